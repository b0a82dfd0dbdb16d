"""Shows another program only some of the GPUs."""

import os
from collections.abc import Mapping, Sequence

VISIBILITY_VARIABLES = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def visible_devices(
    indices: Sequence[int], kind: str, within: Mapping[str, str] = os.environ
) -> dict[str, str]:
    """`indices` are torch's, which count within the mask of those variables."""
    mask = within.get("HIP_VISIBLE_DEVICES" if kind == "rocm" else "") or within.get(
        "CUDA_VISIBLE_DEVICES"
    )
    listed = ",".join(mask.split(",")[i].strip() if mask else str(i) for i in indices)
    # vLLM on ROCm refuses to start if the two differ.
    return dict.fromkeys(VISIBILITY_VARIABLES[0 if kind == "rocm" else 1 : 2], listed)
