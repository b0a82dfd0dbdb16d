"""Gives kernels without shapes their layers, by their place between attention and experts."""

import functools
import itertools
from dataclasses import dataclass, field, replace

from rocmtune.core.inputs.model_blocks import (
    Attention,
    Experts,
    GatedDeltaNet,
    LatentAttention,
    Mamba,
    Mlp,
)
from rocmtune.core.inputs.model_layers import Linear
from rocmtune.core.profiles.kernel_roles import AITERS_ADD_AND_NORM, FP8_KERNEL
from rocmtune.core.profiles.layer_costs import BY_PLACE, LayerCosts
from rocmtune.core.profiles.step_layout import (
    ANCHORS,
    Run,
    StepLayout,
    is_within_attention,
    traced_description,
)
from rocmtune.core.profiles.trace import Launch


@dataclass
class _Gap:
    """A gap lists the GEMMs that are expected between two runs. None is one of unknown shape."""

    front: list[Linear | None] = field(default_factory=list)
    back: list[Linear | None] | None = None
    """If this is set, any number of GEMMs can run between the front ones and these."""
    is_certain: bool = False
    """This is set on the last gap if only the head can follow its front."""

    def expect(self, *linears: Linear | None) -> None:
        (self.front if self.back is None else self.back).extend(linears)

    def expect_anything(self) -> None:
        self.back = []

    def paired_with(self, positions: list[int]) -> list[tuple[int, Linear | None]]:
        front, back = self.front, self.back or []
        spare = len(positions) - len(front) - len(back)
        if spare < 0 or (spare and self.back is None):
            return []
        return list(zip(positions, [*front, *[None] * spare, *back], strict=True))


def place_shapeless_kernels(step: StepLayout) -> None:
    """Gives GEMMs without shapes their layers, if the step has the runs that are expected."""
    gemms = [at for at, role in enumerate(step.roles) if role == "gemm" and step.is_shapeless(at)]
    gemms = [at for at in gemms if not _is_inner(step.traced[at])]
    runs = [run for run in step.runs if run.block]
    if not gemms or not runs or not step.has_all_layers:
        return
    assert step.batch is not None
    assumption = BY_PLACE
    is_replayed = step.traced[gemms[0]].is_replayed
    is_padding_known = step.batch.padded_tokens or step.layers.model.graph_sizes
    if is_replayed and not (is_padding_known or step.shown_padding):
        assumption += ", and that its graph has one of the server's default sizes"
    edges = [-1, *(at for run in runs for at in (run.positions[0], run.positions[-1]))]
    spans = zip(edges[::2], [*edges[1::2], len(step.roles)], strict=True)
    has_inner_gemms = not any(_is_inner(step.traced[run.positions[0]]) for run in runs)
    gaps = _gaps(step.layers, bool(step.batch.prefill.tokens), has_inner_gemms)
    shapeless = set(gemms)
    found = [
        (gap, _placed_in(step, gap, span, shapeless), not shapeless.isdisjoint(span))
        for gap, span in zip(gaps, (range(start + 1, end) for start, end in spans), strict=True)
    ]
    # A gap with an open count cannot show that the server runs other GEMMs. The others can.
    if any(gap.back is None and has_any and not its for gap, its, has_any in found):
        found = [each for each in found if each[0].back is None]
    placed = {at: linear for _, its, _ in found for at, linear in its.items()}
    # The head takes one row of each request, which only in decoding is every row.
    spare = [at for at in gemms if at > max(placed, default=len(step.roles))]
    if (
        len(spare) == 1
        and spare[0] > edges[-1]
        and not step.batch.prefill.tokens
        and gaps[-1].is_certain
        and len(found) == len(gaps)
    ):
        placed[spare[0]] = step.layers.linears[-1]
    for position, linear in placed.items():
        if linear.dtype == step.layers.dtype and FP8_KERNEL.search(step.traced[position].kernel):
            linear = replace(linear, dtype="fp8")
        helpers = itertools.takewhile(
            lambda at: step.roles[at] == "gemm helper", range(position + 1, len(step.roles))
        )
        tokens = step.padded_tokens if step.traced[position].is_replayed else step.batch.tokens
        step.describe([position, *helpers], step.layers.gemm(linear, tokens, assumption))
    _place_small_kernels(step, placed, runs)


def _is_inner(launch: Launch) -> bool:
    """Returns whether attention's op launched the kernel, in a trace that has the op's shapes."""
    return is_within_attention(launch) and bool(launch.op and launch.op.dims)


def _placed_in(step: StepLayout, gap: _Gap, span: range, shapeless: set[int]) -> dict[int, Linear]:
    """Returns the layers of a gap's shapeless GEMMs, unless those with shapes contradict it."""
    expected = {(each.n, each.k) for each in (*gap.front, *(gap.back or ())) if each}
    traced = {}
    for at in span:
        op = step.traced[at].op if step.roles[at] == "gemm" else None
        if op and (gemm := traced_description(op).gemm) and (gemm.n, gemm.k) in expected:
            traced[at] = gemm.n, gemm.k
    pairs = gap.paired_with([at for at in span if at in shapeless or at in traced])
    if any(each and at in traced and traced[at] != (each.n, each.k) for at, each in pairs):
        return {}
    return {at: linear for at, linear in pairs if linear and at in shapeless}


def _place_small_kernels(step: StepLayout, placed: dict[int, Linear], runs: list[Run]) -> None:
    """Describes what runs after a placed GEMM or after experts, up to the next product."""
    layers, tokens = step.layers, step.padded_tokens
    norm = layers.streaming("norm", "residual and norm", tokens, 4 * layers.rank.hidden)
    spec = ("M", tokens), ("N", layers.rank.hidden), ("dtype", layers.dtype)
    following = {run.positions[-1]: norm for run in runs if run.role == "experts"}
    for position, linear in placed.items():
        name = linear.name.rpartition(".")[2]
        if name in ("o_proj", "out_proj", "down_proj"):
            following[position] = norm
        elif name == "gate_up_proj":
            moved = 3 * linear.n // 2
            following[position] = layers.streaming("elementwise", "mlp.act_fn", tokens, moved)
        elif name == "qkv_proj":
            about = layers.streaming("elementwise", "rope and cache write", tokens, 2 * linear.n)
            following[position] = about
    small = ("norm", "reduction", "elementwise", "cache write")
    for start, about in following.items():
        stretch = itertools.takewhile(
            lambda at: step.roles[at] not in ("gemm", *ANCHORS),
            range(start + 1, len(step.roles)),
        )
        if own := [at for at in stretch if step.roles[at] in small and step.is_shapeless(at)]:
            kernels = [step.traced[at].kernel for at in own]
            is_one_norm = len(kernels) == 1 and AITERS_ADD_AND_NORM.search(kernels[0])
            if about is norm and is_one_norm:
                about = replace(norm, family="rms_norm", spec=spec)
            step.describe(own, about)


@functools.lru_cache(maxsize=8)
def _gaps(layers: LayerCosts, has_prompts: bool, has_inner_gemms: bool) -> list[_Gap]:
    """Returns the GEMMs that the model runs before its first run, and after each.

    `has_inner_gemms` says whether those within latent attention's op are without shapes too.
    """
    gaps = [_Gap(back=[])]
    for layer, block in layers.blocks:
        linears = [layers.linear(each, layer) for each in block.projections(layers.rank)]
        if isinstance(block, Mlp):
            gaps[-1].expect(*linears)
            continue
        before, after = gaps[-1], _Gap()
        gaps.append(after)
        if isinstance(block, Experts) and [each.name for each in linears] == ["router"]:
            before.expect(*linears)
        elif isinstance(block, Attention | GatedDeltaNet | Mamba):
            before.expect(*linears[:-1])
            after.expect(linears[-1])
        elif (
            isinstance(block, LatentAttention)
            and not (block.indexer or block.has_output_gate)
            and not (has_prompts and has_inner_gemms)
        ):
            # In decoding, `kv_b_proj` is split into a batched GEMM on each side of the attention.
            absorbed = [None] if has_inner_gemms else []
            before.expect(*linears[:2], *absorbed)
            after.expect(*absorbed, linears[-1])
        else:
            # Servers differ in where they run shared experts and indexers.
            before.expect_anything()
            after.expect_anything()
    gaps[-1].is_certain = gaps[-1].back is None
    gaps[-1].expect_anything()
    return gaps
