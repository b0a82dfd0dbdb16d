"""vLLM's and SGLang's fused-MoE Triton kernel, whose tiles they read from a JSON file."""

import functools
import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import replace

from rocmtune.core.backends.discovery_context import DiscoveryContext, NothingToLoadError
from rocmtune.core.backends.moe_workload import StackMoe
from rocmtune.core.backends.triton_moe.stack_kernels import moe_stack
from rocmtune.core.kernels import tensors
from rocmtune.core.kernels.gemm.triton_space import amd_choices, at_most, blocks, fits
from rocmtune.core.kernels.provider import ListedProvider, Provider, allocating_kernel
from rocmtune.core.kernels.space import Space
from rocmtune.core.measure.contracts import Kernel
from rocmtune.core.session.records import Discovery, Environment, Params
from rocmtune.core.session.settings import Value

CONSUMER = "moe_json"
_MOST_TOKENS = 32_768
_OUR_NAMES = {f"BLOCK_SIZE_{size}": f"block_{size.lower()}" for size in "MNK"}


def discover(inquiry: DiscoveryContext) -> Discovery:
    name, spec = inquiry.environment.stack, inquiry.target.spec
    if spec["dtype"] == "fp4":
        raise NothingToLoadError(
            f"{name} runs MXFP4 experts on _matmul_ogs, whose tiles no file or variable can set"
        )
    if inquiry.environment.kind == "cpu":
        raise NothingToLoadError(f"{name}'s MoE kernel needs a GPU")
    moe = StackMoe.from_spec(spec | {"stack": name})
    with inquiry.patiently():
        stack = moe_stack(name)
    file_name, today = stack.file_name(moe), stack.configs_today(moe, moe.m)[0]
    is_tuned = moe.m in stack.tuned_counts(moe) and not inquiry.settings.retune
    if not is_tuned or inquiry.settings.collect:
        # SGLang compiles its helpers on their first use.
        kernel = MoeToday().bind(moe, {}, inquiry.environment)
        inquiry.started(moe, kernel, inquiry.inputs_of(moe))
    return Discovery(
        consumer=CONSUMER,
        spec={"stack": name, "today": json.dumps(today)},
        facts={"file": file_name, "today": changes_with_tokens(replace(moe, m=1))},
        is_tuned=is_tuned,
        note=f"{file_name} has it" if is_tuned else f"{name} reads {file_name}",
    )


@functools.cache
def changes_with_tokens(moe: StackMoe) -> list[tuple[int, list[Params]]]:
    """Each token count from which the stack picks other configurations, with those."""
    picks = functools.partial(moe_stack(moe.stack).configs_today, moe)
    runs = itertools.groupby(range(1, _MOST_TOKENS + 1), picks)
    return [(next(counts), configs) for configs, counts in runs]


class MoeToday(ListedProvider[StackMoe]):
    name = "as_today"

    def warm_up(self, workload: StackMoe) -> None:
        moe_stack(workload.stack)

    def bind(self, workload: StackMoe, params: Params, environment: Environment) -> Kernel:
        stack = moe_stack(workload.stack)
        return allocating_kernel(
            lambda inputs, *_: [stack.run(workload, inputs, params)], stack.prepack(workload)
        )


class FusedMoe(Provider[StackMoe]):
    name = "fused_moe"
    revision = 1

    def space(self, workload: StackMoe, environment: Environment) -> Space:
        moe, is_amd = workload, environment.kind == "rocm"
        usual_rows = math.ceil(moe.pairs / moe.experts)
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
