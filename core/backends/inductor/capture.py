"""The capture of Inductor's kernels as a compiled function launches them.

Everything here is torch's private API, as of 2.11 and 2.13.
"""

import functools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from rocmtune.core.errors import InputError
from rocmtune.core.kernels.custom import loader
from rocmtune.core.kernels.custom.definitions import CompiledFunction
from rocmtune.core.session.records import Params, Target, canonical, describe
from rocmtune.core.workers.jobs import CandidateError

_KINDS = ("POINTWISE", "REDUCTION", "PERSISTENT_REDUCTION")
# The lookup table drops every other setting, and only this one can be left out.
_OPTIONAL_SETTINGS = ("waves_per_eu",)
_NAME_SHOWN = 36


@dataclass(frozen=True)
class KernelSource:
    """A source names a `CompiledFunction` in a user's file, and one of its shapes."""

    file: str
    digest: str
    name: str
    shape: str


def heuristics() -> Any:
    from torch._inductor.runtime import triton_heuristics

    if not hasattr(triton_heuristics, "lookup_autotune_config"):
        raise InputError(
            f"torch {torch.__version__} cannot load Inductor winners; 2.9 and later can"
        )
    return triton_heuristics


def key_of(autotuner: Any) -> str:
    hashed = heuristics().generate_lookup_hash_from_source_code
    return str(hashed(str(autotuner.size_hints), autotuner.fn.src))


def config_in_use(autotuner: Any) -> Params:
    config = autotuner.launchers[0].config
    return {**config.kwargs, "num_warps": config.num_warps}


def launch_all(source: KernelSource, on_launch: Callable[[Any, tuple[Any, ...]], None]) -> Any:
    """Runs the function once. `on_launch` gets each kernel and its arguments before it runs."""
    kind = heuristics().CachingAutotuner
    launch, function = kind.run, _compiled(source)

    def watched(autotuner: Any, *arguments: Any, **options: Any) -> Any:
        if autotuner.heuristic_type.name in _KINDS and "_fused_" in autotuner.fn.src:
            on_launch(autotuner, arguments)
        return launch(autotuner, *arguments, **options)

    try:
        inputs = inputs_of(source)
        with torch.no_grad(), mock.patch.object(kind, "run", watched):
            return function(*inputs)
    except Exception as error:
        raise loader.explained(source.file, error) from None


def inputs_of(source: KernelSource) -> Sequence[Any]:
    torch.manual_seed(0)
    device = torch.device("cuda", torch.cuda.current_device())
    inputs = definition_of(source).inputs(json.loads(source.shape), device)
    return inputs if isinstance(inputs, list | tuple) else [inputs]


def definition_of(source: KernelSource) -> CompiledFunction:
    found = loader.definitions_in(source.file, source.digest)[source.name]
    assert isinstance(found, CompiledFunction)
    return found


@functools.lru_cache(maxsize=1)
def _compiled(source: KernelSource) -> Callable[..., Any]:
    definition = definition_of(source)
    # Or a second shape would be compiled as a dynamic one.
    torch._dynamo.reset()
    options = dict(torch._inductor.list_mode_options(definition.mode or "default"))
    # None of these changes a kernel's source, and each would hide its launch or its compiler.
    options |= {"triton.cudagraphs": False, "fx_graph_cache": False, "compile_threads": 1}
    return torch.compile(definition.function, dynamic=definition.dynamic, options=options)


def targets_of(file: str, digest: str, name: str, shape: Params) -> Iterator[Target]:
    kernels: dict[str, Any] = {}
    source = KernelSource(file, digest, name, canonical(shape))
    launch_all(source, lambda autotuner, _: kernels.update({key_of(autotuner): autotuner}))
    for key, autotuner in kernels.items():
        settings = [n for n in autotuner.launchers[0].config.kwargs if n not in _OPTIONAL_SETTINGS]
        if not all(n.endswith("BLOCK") for n in settings):
            continue
        # Beyond Inductor's own limits, it may have left out a mask that a block would need.
        prefixes = {n: n.removesuffix("BLOCK") for n in settings}
        largest = {
            n: min(autotuner.size_hints[prefix.lower()], heuristics().TRITON_MAX_BLOCK[prefix])
            for n, prefix in prefixes.items()
        }
        kernel = autotuner.fn.__name__.removeprefix("triton_").replace("_fused_", " ", 1)
        yield Target(
            family="inductor",
            spec={
                "definition": name,
                "shape": source.shape,
                "kernel": autotuner.fn.__name__,
                "_file": file,
                "_digest": digest,
                "_key": key,
                "_largest": json.dumps(largest),
                "_sizes": json.dumps(autotuner.size_hints),
            },
            name=" ".join(filter(None, [name, describe(shape), kernel[:_NAME_SHOWN]])),
            source=Path(file).name,
        )


class Captured:
    """This is one launch of one kernel, with its tensors as they were just before."""

    def __init__(self, source: KernelSource, key: str) -> None:
        self._arguments: list[Any] = []

        def keep(autotuner: Any, arguments: tuple[Any, ...]) -> None:
            if not self._arguments and key_of(autotuner) == key:
                self._autotuner = autotuner
                self._arguments = [_copy_of(a) if isinstance(a, Tensor) else a for a in arguments]

        launch_all(source, keep)
        if not self._arguments:
            raise CandidateError("error", "Inductor no longer generates this kernel")
        self._places = [i for i, each in enumerate(self._arguments) if isinstance(each, Tensor)]
        self.inputs: list[Tensor] = [self._arguments[place] for place in self._places]
        names = [self._autotuner.fn.arg_names[place] for place in self._places]
        changed = self._autotuner.mutated_arg_names
        self.written = [i for i, n in enumerate(names) if n in changed or "out_ptr" in n]
        for position in self.written:
            if names[position] not in changed and "in_out" not in names[position]:
                self.inputs[position].zero_()  # It may hold an earlier run's right answer.
        self.expected = self.outputs_of(self.launcher({}), self.inputs)

    def launcher(self, params: Params) -> Callable[[list[Tensor]], None]:
        """Returns a launch with those blocks or, given no parameters, with Inductor's own."""
        autotuner = self._autotuner
        if params:
            import triton

            blocks = {name: value for name, value in params.items() if name != "num_warps"}
            config = triton.Config(blocks, num_warps=params["num_warps"], num_stages=1)
            config.found_by_coordesc = True  # Or it would search on from here.
            compiled = autotuner._precompile_config(config).make_launcher()
            autotuner = object.__new__(type(autotuner))
            vars(autotuner).update(
                vars(self._autotuner), launchers=[compiled], _cached_launcher=None
            )

        def launch(tensors: list[Tensor]) -> None:
            arguments = list(self._arguments)
            for place, tensor in zip(self._places, tensors, strict=True):
                arguments[place] = tensor
            autotuner.run(*arguments, stream=torch.cuda.current_stream().cuda_stream)

        return launch

    def outputs_of(self, launch: Callable[[list[Tensor]], None], inputs: Any) -> list[Tensor]:
        tensors = [t.clone() if i in self.written else t for i, t in enumerate(inputs)]
        launch(tensors)
        return [tensors[position] for position in self.written]


def _copy_of(tensor: Tensor) -> Tensor:
    """Returns a flat copy of a tensor's memory.

    A kernel takes an address and has the strides in its source, so the layout must stay.
    """
    elements = tensor.untyped_storage().nbytes() // tensor.element_size() - tensor.storage_offset()
    return tensor.detach().as_strided((elements,), (1,)).clone()
