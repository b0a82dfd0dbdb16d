"""The plug-in that vLLM and SGLang load through their entry points.

It is copied beside an export, or into a launch's private folder, and is never installed. The
server's Python may not have rocmtune, so it imports only itself, torch, Triton and the framework.

It does nothing unless one of two variables is set. The first names exports whose winners no file
of the framework's can hold. The second names the folder through which a search changes a running
server, and the `live` package that serves it is in no export.
"""

import importlib
import os

KERNELS_VARIABLE = "ROCMTUNE_KERNELS"
CHANNEL_VARIABLE = "ROCMTUNE_CHANNEL"


def vllm() -> None:
    """Is vLLM's entry point, which its front end, its engine and each worker call."""
    _start("vllm")


def sglang() -> None:
    """Is SGLang's entry point, which each rank's scheduler calls."""
    _start("sglang")


def _start(framework: str) -> None:
    if os.environ.get(KERNELS_VARIABLE):
        importlib.import_module(".winners", __name__).install()
    if os.environ.get(CHANNEL_VARIABLE):
        importlib.import_module(".live", __name__).install(framework)
