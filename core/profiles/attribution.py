"""Gives each kernel of a server's step the layer and the cost that the model's config implies."""

import functools
import re
from dataclasses import replace

from rocmtune.core.inputs.model_blocks import (
    CachedBlock,
    Experts,
    RecurrentBlock,
)
from rocmtune.core.profiles import costs
from rocmtune.core.profiles.kernel_roles import FP8_KERNEL
from rocmtune.core.profiles.layer_costs import NO_LENGTHS, LayerCosts
from rocmtune.core.profiles.placement import place_shapeless_kernels
from rocmtune.core.profiles.step_layout import (
    LARGEST_PADDING,
    Run,
    StepLayout,
    traced_description,
)
from rocmtune.core.profiles.steps import Batch
from rocmtune.core.profiles.trace import Launch, OpDescription, TracedOp

_16_BIT_WITH_NARROW_WEIGHTS = re.compile(r"[bf]+p?16x(mx)?fp[48]|a16w[48]|marlin")
_FP8_CACHE = re.compile(r"Fp8KVCacheDataType[)E][1-9]|_fp8|Fp8_|e4m3|e5m2|a(8|16)w8")
_SPREADS_EXPERTS = re.compile(r"all_?(to_?|2)all|deep_ep|EpDispatch|EpCombine", re.IGNORECASE)
_ALL_REDUCE = re.compile(r"all_?reduce|cross_device_reduce|quick_?reduce", re.IGNORECASE)
_ANY_COLLECTIVE = re.compile(r"cclDevKernel_Generic|[rs]cclGenericKernel|mscclKernel")


def attribute(layers: LayerCosts, batch: Batch | None, launches: list[Launch]) -> list[Launch]:
    """Returns the step's launches, with ops that carry what the model says of them."""
    if batch and not batch.tokens:
        return launches
    step = StepLayout(layers, batch, launches)
    for position, launch in enumerate(launches):
        if launch.op and (named := _named(layers, launch.op)):
            step.launches[position] = launch._replace(op=named)
    is_spread = any(map(_SPREADS_EXPERTS.search, {launch.kernel for launch in launches}))
    _describe_runs(step, is_spread)
    if batch:
        _describe_all_reduces(step, is_spread)
        place_shapeless_kernels(step)
    return step.launches


@functools.lru_cache(maxsize=4096)
def _named(layers: LayerCosts, op: TracedOp) -> TracedOp | None:
    about = traced_description(op)
    return replace(op, description=layers.named(about)) if about.gemm else None


def _describe_runs(step: StepLayout, is_spread: bool) -> None:
    layers, batch, start = step.layers, step.batch, 0
    attention, kv_dtype = functools.cache(layers.attention), _kv_dtype(step)
    for run in step.runs:
        if isinstance(run.block, Experts):
            _describe_experts(step, run, run.block, start, is_spread)
        elif isinstance(run.block, CachedBlock) and batch:
            step.describe(run.positions, attention(run.block, batch, kv_dtype))
        elif isinstance(run.block, RecurrentBlock) and batch:
            step.describe(run.positions, layers.recurrent(run.block, batch))
        elif run.role == "attention" and not batch and step.is_shapeless(run.positions[0]):
            step.describe(run.positions, OpDescription("attention", reason=NO_LENGTHS))
        start = run.positions[-1]


def _describe_experts(
    step: StepLayout, run: Run, block: Experts, start: int, is_spread: bool
) -> None:
    # The same call of an op quantises the tokens before the experts, and adds up their results.
    first, last = _end_of_call(step, run.positions[0], -1), _end_of_call(step, run.positions[-1], 1)
    routing = [at for at in range(start, last) if step.roles[at] == "routing"]
    # The activation and any quantisation lie between the experts' two GEMMs.
    inner = ("elementwise", "other")
    own = [at for at in range(first, last + 1) if at in run.positions or step.roles[at] in inner]
    traced = _traced_tokens(step, [*own, *routing], block)
    padded = traced or (step.padded_tokens if step.batch else None)
    if not padded:
        return
    tokens = step.batch.tokens if step.batch else padded
    replicas = step.layers.replicas if step.batch and step.has_all_layers else 1
    if replicas > 1:
        tokens *= replicas
    elif not tokens <= padded <= 2 * tokens + LARGEST_PADDING:
        tokens = padded  # The experts take a chunk at a time, or other ranks' tokens too.
    names = " ".join(step.traced[position].kernel for position in own)
    is_16_bit = _16_BIT_WITH_NARROW_WEIGHTS.search(names)
    precision = step.layers.dtype if is_16_bit else "fp8" if FP8_KERNEL.search(names) else None
    step.describe(own, step.layers.experts(block, tokens, padded, precision, is_spread, replicas))
    if routing:
        step.describe(routing, step.layers.routing(block, tokens // replicas))


def _end_of_call(step: StepLayout, position: int, direction: int) -> int:
    """Returns the furthest position in this direction that the same call of an op has launched."""
    op, call = step.traced[position].op, step.traced[position].call
    while op and 0 <= (further := position + direction) < len(step.traced):
        if (step.traced[further].op, step.traced[further].call) != (op, call):
            break
        position = further
    return position


def _traced_tokens(step: StepLayout, positions: list[int], block: Experts) -> int | None:
    """Returns the rows of the hidden states that a MoE op was passed, which may be padded."""
    for op in filter(None, (step.traced[position].op for position in positions)):
        for tensor in costs.tensors_of(op)[:1] if re.search("moe|experts", op.name) else ():
            if len(tensor.dims) == 2 and 1 <= tensor.dims[1] / block.input_dim < 1.25:
                return tensor.dims[0]
    return None


def _kv_dtype(step: StepLayout) -> str:
    """Returns the cache's type: the one that is set, or that kernels' names or inputs show."""
    roles = ("attention", "cache write")
    users = [each for each, role in zip(step.traced, step.roles, strict=True) if role in roles]
    ops = {launch.op for launch in users if launch.op}
    tensors = [t for op in ops for t in costs.tensors_of(op) if len(t.dims) > 1]
    is_narrow = any(tensor.dtype in ("fp8", "uint8") for tensor in tensors) or any(
        map(_FP8_CACHE.search, {launch.kernel for launch in users})
    )
    return step.layers.model.kv_dtype or ("fp8" if is_narrow else step.layers.dtype)


def _describe_all_reduces(step: StepLayout, is_spread: bool) -> None:
    if step.layers.rank.tp == 1 or not step.runs:
        return
    found = [at for at, role in enumerate(step.roles) if role == "collective"]
    named = [at for at in found if _ALL_REDUCE.search(step.traced[at].kernel)]
    if not named and not is_spread:
        # RCCL has one kernel for all collectives. The one after the head gathers the logits.
        head = max((at for at, role in enumerate(step.roles) if role == "gemm"), default=0)
        named = [at for at in found if at < head and _ANY_COLLECTIVE.search(step.traced[at].kernel)]
    about = step.layers.all_reduce(step.padded_tokens)
    for position in named:
        step.describe([position], about)
