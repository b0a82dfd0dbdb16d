"""The backend of vLLM's and SGLang's fused-MoE Triton kernel, whose tiles are in JSON files.

Both stacks take the entry nearest to the token count, so a file of winners alone would apply them
to every count. Each exported file therefore spells out today's choice wherever no winner holds.
"""

import bisect
import functools
import itertools
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from rocmtune.core.backends.activation import SetVariable
from rocmtune.core.backends.backend import (
    Availability,
    Backend,
    DiscoveryContext,
    Facts,
    LoadCheck,
    LogPattern,
    NothingToLoadError,
    why_no_triton,
)
from rocmtune.core.backends.export import (
    FILE_SUFFIXES,
    REACH,
    Export,
    ExportFormat,
    TargetResult,
    nearby_counts,
    plain_name,
)
from rocmtune.core.backends.triton_moe.stack_kernels import StackMoe, moe_stack
from rocmtune.core.errors import InputError
from rocmtune.core.hardware import stacks
from rocmtune.core.kernels import tensors
from rocmtune.core.kernels.family import Family
from rocmtune.core.kernels.gemm.triton_space import amd_choices, at_most, blocks, fits
from rocmtune.core.kernels.provider import ListedProvider, Provider, allocating_kernel
from rocmtune.core.kernels.space import Space
from rocmtune.core.measure.contracts import Kernel
from rocmtune.core.session.optimization import FILES
from rocmtune.core.session.records import Discovery, Environment, Params
from rocmtune.core.session.settings import Value
from rocmtune.core.session.state import Session

_MOST_TOKENS = 32_768
_OUR_NAMES = {f"BLOCK_SIZE_{size}": f"block_{size.lower()}" for size in "MNK"}


class MoeFacts(Facts):
    """These are the facts of a MoE layer that the stack runs on its Triton kernel."""

    file: str
    """This is the name of the file in which the stack looks for the layer's tiles."""
    today: list[tuple[int, list[dict[str, Any]]]]
    """This holds each token count from which the stack picks other tiles, with those tiles."""


def _discover(context: DiscoveryContext, backend_name: str) -> Discovery:
    name, spec = context.environment.stack, context.target.spec
    if spec["dtype"] == "fp4":
        raise NothingToLoadError(f"{name} runs these fp4 experts on no kernel that can be tuned")
    if context.environment.kind == "cpu":
        raise NothingToLoadError(f"{name}'s MoE kernel needs a GPU")
    moe = StackMoe.from_spec(spec | {"stack": name})
    with context.keep_alive():
        stack = moe_stack(name)
    file_name, today = stack.file_name(moe), stack.configs_today(moe, moe.m)[0]
    # A shipped table was tuned for uniform routing, which a recorded one may be far from.
    is_tuned = moe.m in stack.tuned_counts(moe) and not (context.settings.retune or moe.active)
    if not is_tuned or context.settings.collect:
        # SGLang compiles its helpers on their first use.
        kernel = MoeToday().bind(moe, {}, context.environment)
        context.run_once(moe, kernel, context.inputs_of(moe))
    return Discovery(
        consumer=backend_name,
        spec={"stack": name, "today": json.dumps(today)},
        facts=MoeFacts(file=file_name, today=changes_with_tokens(replace(moe, m=1))).stored(),
        is_tuned=is_tuned,
        note=f"{file_name} has it" if is_tuned else f"{name} reads {file_name}",
    )


@functools.cache
def changes_with_tokens(moe: StackMoe) -> list[tuple[int, list[Params]]]:
    """Returns each token count from which the stack picks other tiles, with those tiles."""
    picks = functools.partial(moe_stack(moe.stack).configs_today, moe)
    runs = itertools.groupby(range(1, _MOST_TOKENS + 1), picks)
    return [(next(counts), configs) for configs, counts in runs]


class MoeToday(ListedProvider[StackMoe]):
    """This baseline runs the stack's kernel with the tiles that the stack picks."""

    name = "as_today"

    def warm_up(self, workload: StackMoe) -> None:
        moe_stack(workload.stack)

    def bind(self, workload: StackMoe, params: Params, environment: Environment) -> Kernel:
        stack = moe_stack(workload.stack)
        return allocating_kernel(
            lambda inputs, *_: [stack.run(workload, inputs, params)], stack.prepack(workload)
        )


class FusedMoe(Provider[StackMoe]):
    """This provider searches the tiles of the stack's kernel."""

    name = "fused_moe"
    revision = 1
    compiles_at_launch = True

    def space(self, workload: StackMoe, environment: Environment) -> Space:
        moe, is_amd = workload, environment.kind == "rocm"
        usual_rows = math.ceil(moe.pairs / (moe.active or moe.experts))
        widest_k = tensors.SCALE_BLOCK if moe.has_block_scales else max(moe.n, moe.k)
        choices: dict[str, Sequence[Value]] = {
            "BLOCK_SIZE_M": blocks(min(4 * usual_rows, 128), smallest=16),
            "BLOCK_SIZE_N": blocks(max(2 * moe.n, moe.k), smallest=32),
            "BLOCK_SIZE_K": blocks(widest_k, smallest=64 if moe.is_fp8 else 32),
            "GROUP_SIZE_M": (1, 4, 16, 64) if usual_rows > 16 else (1, 16),
            "num_warps": (2, 4, 8),
            "num_stages": (1, 2, 3) if is_amd else (2, 3, 4, 5),
            **amd_choices(environment),
        }

        def is_valid(params: Params) -> bool:
            ours = {_OUR_NAMES.get(name, name): value for name, value in params.items()}
            return fits(ours, environment, 1 if moe.is_fp8 else tensors.ELEMENT_BYTES)

        def nearest(wanted: dict[str, int]) -> Params:
            return {name: at_most(wanted.get(name, 0), values) for name, values in choices.items()}

        usual = {"BLOCK_SIZE_M": 2 * usual_rows, "num_stages": 2 if is_amd else 4, "num_warps": 4}
        today = usual | json.loads(moe.today)
        guesses = [
            usual | {"BLOCK_SIZE_N": n, "BLOCK_SIZE_K": k, "num_warps": warps}
            for n, k, warps in ((64, 128, 4), (128, 128, 4), (256, 64, 8), (32, 256, 4))
        ]
        guesses += [today | {"BLOCK_SIZE_N": 2 * today["BLOCK_SIZE_N"]}, today | {"num_stages": 3}]
        return Space(choices, is_valid, list(map(nearest, guesses)))

    def bind(self, workload: StackMoe, params: Params, environment: Environment) -> Kernel:
        return MoeToday().bind(workload, params, environment)


def _export(session: Session, results: Sequence[TargetResult], output: Path) -> Export:
    """Returns a file for each layer, and a second where SGLang's two GEMMs have other tiles."""
    if output.suffix.lower() in FILE_SUFFIXES:
        raise InputError("the stack finds its MoE file by name, so give a folder as the output")
    environment = session.run.environment
    assert environment is not None
    export, folder = Export(), output
    if environment.stack == "sglang":
        version = environment.toolchain["triton"].replace(".", "_")
        folder = output / "configs" / plain_name(f"triton_{version}")
        export.steps.append(SetVariable("SGLANG_MOE_CONFIG_DIR", str(output)))
        export.warnings.append("SGLang reads no other MoE file once SGLANG_MOE_CONFIG_DIR is set")
    else:
        export.steps.append(SetVariable("VLLM_TUNED_CONFIG_FOLDER", str(output)))
    layers: dict[str, list[TargetResult]] = defaultdict(list)
    for result in results:
        layers[plain_name(MoeFacts.of(result.discovery).file)].append(result)
    for name, its_results in layers.items():
        today = MoeFacts.of(its_results[0].discovery).today
        wins = {
            int(r.target.spec["M"]): r.winner.params if r.winner else None
            for r in its_results
            if r.leaderboard.measured
        }
        up, down = (entries([(first, each[i]) for first, each in today], wins) for i in (0, -1))
        export.files[folder / name] = json.dumps(up, indent=4) + "\n"
        for result in [each for each in its_results if each.winner]:
            gets_tiles = functools.partial(_holds_at, int(result.target.spec["M"]), sorted(wins))
            export.nearby_counts[result.target.id] = nearby_counts(result, [], gets_tiles)
        if down != up:
            down_name = f"{name.removesuffix('.json')}_down.json"
            export.files[folder / down_name] = json.dumps(down, indent=4) + "\n"
    for variable in ("VLLM_TUNED_CONFIG_FOLDER", "SGLANG_MOE_CONFIG_DIR"):
        if Path(before := environment.stack_setup.get(variable) or output) != output:
            export.warnings.append(f"{before} will no longer be read; copy its other layers' files")
    return export


def _nearest(counts: Sequence[int], tokens: int) -> int | None:
    """Returns the measured count whose result holds for that many tokens, if any does."""
    near = [count for count in counts if count / REACH <= tokens <= count * REACH]
    return min(near, key=lambda count: abs(count - tokens), default=None)


def _holds_at(count: int, counts: Sequence[int], tokens: int) -> bool:
    return _nearest(counts, tokens) == count


def entries(
    today: Sequence[tuple[int, Params]], wins: dict[int, Params | None]
) -> dict[int, Params]:
    """Returns a file's tiles by token count.

    `today` has each count from which the stack's choice changes, and `wins` has each measured
    count, with its winner or None.
    """
    firsts, counts = [first for first, _ in today], sorted(wins)

    def config_at(tokens: int) -> Params:
        nearest = _nearest(counts, tokens)
        win = wins[nearest] if nearest else None
        return win or today[bisect.bisect(firsts, tokens) - 1][1]

    found: dict[int, Params] = {}
    last = max(firsts[-1], int(REACH * max(counts, default=0)) + 1)
    # An entry on each side of a change puts that change exactly between them.
    for config, run in itertools.groupby(range(1, last + 1), config_at):
        tokens = list(run)
        found |= dict.fromkeys([tokens[0], tokens[-1]], config)
    return dict(sorted((found | {count: win for count, win in wins.items() if win}).items()))


class TritonMoeBackend(Backend):
    """This backend tunes the MoE layers that a serving stack does not give to AITER."""

    name = "moe_json"
    export_formats = (ExportFormat("moe", _export, is_checked=True, position=30),)
    facts_model = MoeFacts
    triton_modules: ClassVar[Mapping[str, str]] = {
        "vllm": "vllm.model_executor.layers.fused_moe.fused_moe",
        "sglang": "sglang.srt.layers.moe.moe_runner.triton_utils",
    }
    log_patterns_by_variable: ClassVar[Mapping[str, LogPattern]] = {
        "VLLM_TUNED_CONFIG_FOLDER": [f"Using configuration from {FILES}"],
        "SGLANG_MOE_CONFIG_DIR": [f"Using MoE kernel config from {FILES}"],
    }

    def make_family(self) -> Family:
        return Family(self.name, StackMoe.from_spec, MoeToday(), [FusedMoe()])

    def availability(self, environment: Environment) -> Iterable[Availability]:
        no_triton, sample = why_no_triton(environment), "moe:M=19,N=128,K=256,E=5,topk=2"
        no_vllm, no_sglang = (
            stacks.unavailability_reason(stack) or no_triton for stack in ("vllm", "sglang")
        )
        return [
            Availability("vLLM moe", FusedMoe.name, no_vllm, "vllm", sample),
            Availability("SGLang moe", FusedMoe.name, no_sglang, "sglang", sample),
        ]

    def serves(self, family: str, stack: str) -> bool:
        return family == "moe" and stack in ("vllm", "sglang")

    def discover(self, context: DiscoveryContext) -> Discovery:
        return _discover(context, self.name)

    def log_patterns(self, result: TargetResult, export: Export) -> list[LogPattern]:
        [variable] = export.env
        return [[*self.log_patterns_by_variable[variable], MoeFacts.of(result.discovery).file]]

    def is_loaded(self, workload: StackMoe, check: LoadCheck) -> bool:
        in_use = moe_stack(workload.stack).configs_today(workload, workload.m)
        return in_use[0] == check.winner.params
