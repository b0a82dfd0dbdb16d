"""Lists the serving frameworks. A new one is a module here, and an entry in `ADAPTERS`."""

from collections.abc import Sequence

from rocmtune.core.serving.adapters.adapter import Adapter, Profiler
from rocmtune.core.serving.adapters.atom import ATOM
from rocmtune.core.serving.adapters.llama_cpp import LLAMA_CPP
from rocmtune.core.serving.adapters.sglang import SGLANG
from rocmtune.core.serving.adapters.vllm import VLLM

TEMPLATE = Adapter(
    name="command",
    title="server",
    marker=r"(?s:.*)",
    help_flags=(),
    takes_abbreviations=False,
    profilers=(Profiler(lambda folder: {"ROCMTUNE_PROFILE_DIR": folder}),),
    # The program may be llama.cpp under another name, or a script that starts it.
    broken_character_errors=LLAMA_CPP.broken_character_errors,
    typical_start_s=60.0,
)
"""This adapter serves any program that streams OpenAI completions and has {port} in its command."""

ADAPTERS = {adapter.name: adapter for adapter in (VLLM, SGLANG, ATOM, LLAMA_CPP, TEMPLATE)}


def detect(command: Sequence[str]) -> Adapter:
    """Returns the adapter of a command's framework, or `TEMPLATE` if it names none.

    The earliest marker decides, as a model's folder may be named after another framework.
    """
    found = [
        (start, adapter)
        for adapter in ADAPTERS.values()
        if adapter is not TEMPLATE and (start := adapter.first_argument(command))
    ]
    return min(found, key=lambda pair: pair[0])[1] if found else TEMPLATE
