"""Finds and fingerprints the devices to tune on. This imports torch, so it runs in a worker."""

import os
from dataclasses import replace
from typing import Any

import torch

from rocmtune.core.errors import InputError
from rocmtune.core.hardware import architectures, host, parts
from rocmtune.core.session.records import Device, Environment

# These change which vendor kernel is the baseline.
_BASELINE_VARIABLES = (
    "PYTORCH_TUNABLEOP_ENABLED",
    "TORCH_BLAS_PREFER_HIPBLASLT",
    "TORCH_BLAS_PREFER_CUBLASLT",
)


def inspect(device_option: str) -> tuple[Environment, list[str]]:
    """Returns the environment that `--device` selects, and warnings about it."""
    if device_option == "cpu":
        return _cpu(), []
    if torch.cuda.is_available():
        numbers = [0] if device_option == "auto" else map(int, device_option.split(","))
        environment = _gpus(list(dict.fromkeys(numbers)))
        if "triton" in environment.toolchain:
            return environment, []
        return environment, [
            "Triton is not installed, so only the vendor library can be timed; "
            "install the Triton that belongs to this torch"
        ]

    amd_gpus = host.amd_gpu_folders()
    advice = _amd_advice() if amd_gpus else None
    if device_option != "auto" or any(map(host.is_instinct, amd_gpus)):
        cause = (
            advice or f"torch {torch.__version__} sees no GPU, and this needs GPU {device_option}."
        )
        raise InputError(f"{cause}\nTo run on the CPU instead, pass --device cpu.")
    return _cpu(), [advice or "no GPU found: tuning CPU candidates"]


def _amd_advice() -> str:
    if torch.version.hip:
        return (
            "This machine has an AMD GPU, but ROCm's torch cannot open it. Check that you are in "
            "the render and video groups, that a container was started with --device /dev/kfd "
            "--device /dev/dri, and that HIP_VISIBLE_DEVICES and ROCR_VISIBLE_DEVICES list it."
        )
    return (
        f"This machine has an AMD GPU, but torch {torch.__version__} is not a ROCm build. Run "
        "rocmtune inside your ROCm container (rocm/pytorch or rocm/vllm), or replace torch: "
        "`pip install --force-reinstall torch --index-url "
        "https://download.pytorch.org/whl/rocmX.Y`, where X.Y is your ROCm version."
    )


def _cpu() -> Environment:
    features = []
    if torch.backends.mkldnn.is_available():
        features.append("onednn")
        if torch.ops.mkldnn._is_mkldnn_bf16_supported():
            features.append("onednn_bf16")
        if torch.ops.mkldnn._is_mkldnn_fp16_supported():
            features.append("onednn_fp16")
    return replace(
        host.environment(),
        compute_units=min(torch.get_num_threads(), host.usable_cpu_count()),
        features=tuple(features),
        toolchain={"torch": str(torch.__version__)},
    )


def _gpus(numbers: list[int]) -> Environment:
    count = torch.cuda.device_count()
    if max(numbers) >= count:
        raise InputError(f"--device {max(numbers)}: torch sees {count} GPU(s), numbered from 0")
    first, *others = [_gpu(number) for number in numbers]
    for number, other in zip(numbers[1:], others, strict=True):
        if first.differences(other):
            raise InputError(
                f"GPU {numbers[0]} ({first.name}, {first.compute_units} CUs) and GPU {number} "
                f"({other.name}, {other.compute_units} CUs) differ, so their timings cannot be "
                "ranked together; give each a session of its own"
            )
    return replace(
        first,
        devices=tuple(map(_device, numbers)),
        other_devices=tuple(_device(number) for number in range(count) if number not in numbers),
    )


def _device(number: int) -> Device:
    properties = torch.cuda.get_device_properties(number)
    return Device(number, str(properties.uuid), _pci_address(properties))


def _gpu(number: int) -> Environment:
    properties = torch.cuda.get_device_properties(number)
    name, units = properties.name, properties.multi_processor_count
    lds_bytes: int | None
    if torch.version.hip:
        name = parts.name_of_amd_gpu(name, host.pci_device_id_of(_pci_address(properties)))
        arch = properties.gcnArchName.split(":")[0]
        known = architectures.AMD.get(arch, architectures.UNKNOWN_AMD)
        lds_bytes, cache_bytes = known.lds_bytes, known.last_level_cache_bytes
    else:
        arch = f"sm_{properties.major}{properties.minor}"
        lds_bytes, cache_bytes = _shared_memory_bytes(number, properties), properties.L2_cache_size
    return Environment(
        kind="rocm" if torch.version.hip else "cuda",
        name=name,
        arch=arch,
        compute_units=units,
        memory_bytes=properties.total_memory,
        cache_bytes=cache_bytes,
        lds_bytes=lds_bytes,
        xcds=architectures.xcd_count(arch, units),
        toolchain=_gpu_toolchain(),
        partition=host.partition_of(_pci_address(properties)),
    )


def _shared_memory_bytes(number: int, properties: Any) -> int | None:
    if hasattr(properties, "shared_memory_per_block_optin"):
        return int(properties.shared_memory_per_block_optin)
    try:
        from triton.runtime import driver
    except ImportError:
        return None
    return int(driver.active.utils.get_device_properties(number)["max_shared_mem"])


def _pci_address(properties: Any) -> str | None:
    if not hasattr(properties, "pci_bus_id"):
        return None
    domain, bus, device = properties.pci_domain_id, properties.pci_bus_id, properties.pci_device_id
    return f"{domain:04x}:{bus:02x}:{device:02x}"


def _gpu_toolchain() -> dict[str, str]:
    toolchain = {"torch": str(torch.__version__)}
    if torch.version.hip:
        toolchain["hip"] = str(torch.version.hip)
    else:
        toolchain["cuda"] = str(torch.version.cuda)
    toolchain |= {name: os.environ[name] for name in _BASELINE_VARIABLES if name in os.environ}
    try:
        import triton
    except ImportError:
        return toolchain
    return toolchain | {"triton": triton.__version__}
