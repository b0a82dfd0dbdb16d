"""Finds a model's layers among the kernels of one step.

The kernels of attention and of experts are known by their names, and come in the order of the
model's layers.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rocmtune.core.inputs.model_blocks import (
    Block,
    CachedBlock,
    Experts,
    Mlp,
)
from rocmtune.core.profiles import costs
from rocmtune.core.profiles.kernel_roles import Role, role_of
from rocmtune.core.profiles.layer_costs import LayerCosts
from rocmtune.core.profiles.steps import Batch
from rocmtune.core.profiles.trace import Launch, OpDescription, TracedOp

ANCHORS: dict[Role, Role | None] = {
    "attention": "attention helper",
    "experts": "experts helper",
    "linear attention": None,
}
"""These roles mark a layer, each with the role of the kernels that finish its work."""
# Two layers have at least this many GEMMs between their attention. Latent attention has fewer
# between its own kernels.
_GEMMS_BETWEEN_LAYERS = 3
_MOST_DRAFT_LAYERS = 8
# The default sizes of vLLM's and SGLang's graphs have these steps.
_PADDING_UP_TO = ((2, 1), (4, 4), (256, 8))
LARGEST_PADDING = 16

traced_description = functools.lru_cache(maxsize=4096)(costs.describe)


@dataclass
class Run:
    """A run holds the positions of one layer's attention or experts within the step."""

    role: Role
    positions: list[int]
    block: Block | None = None


class StepLayout:
    """A layout holds a step's launches, with their roles and the model's layers among them."""

    def __init__(self, layers: LayerCosts, batch: Batch | None, launches: list[Launch]) -> None:
        self.layers, self.batch, self.traced = layers, batch, launches
        self.launches = list(launches)
        """These are the traced launches, with the descriptions that they have been given so far."""
        self.roles = [_role(launch) for launch in launches]
        self.runs = list(_runs_of(self.roles))
        self._assign_blocks()
        expected = [block for _, block in layers.blocks if not isinstance(block, Mlp)]
        self.has_all_layers = [run.block for run in self.runs if run.block] == expected

    def _assign_blocks(self) -> None:
        for role in ANCHORS:
            blocks = [block for _, block in self.layers.blocks if _role_in(block) == role]
            runs = [run for run in self.runs if run.role == role]
            extra = len(runs) - len(blocks)
            is_a_stage = extra < 0 and len(runs) <= len(blocks) // 2 + 1
            if len(set(blocks)) == 1 and (is_a_stage or self.batch is None):
                # This is a stage of a pipeline, or any number of steps that have no labels.
                blocks = blocks[:1] * len(runs)
            elif not 0 <= extra <= _MOST_DRAFT_LAYERS or extra >= len(blocks):
                continue
            # A drafter's layers come after the model's, and stay without a cost.
            for run, block in zip(runs, blocks, strict=False):
                run.block = block

    def describe(self, positions: Sequence[int], about: OpDescription) -> None:
        """Makes the kernels at these positions one call of an op with this description."""
        traced = self.traced[positions[0]].op
        name, signature = traced.name if traced else "", f"{about.layer} {about.shape}"
        op = TracedOp(name, signature=signature, description=about)
        for position in positions:
            self.launches[position] = self.launches[position]._replace(op=op, call=positions[0])

    def is_shapeless(self, position: int) -> bool:
        op = self.launches[position].op
        return op is None or not (op.description or traced_description(op).cost)

    @functools.cached_property
    def padded_tokens(self) -> int:
        """Returns the rows that the step's layers ran on. A graph has a size of its own."""
        assert self.batch is not None
        tokens = self.batch.tokens
        if not any(launch.is_replayed for launch in self.traced):
            return tokens
        if shown := self.batch.padded_tokens or self.shown_padding:
            return shown
        if larger := [size for size in self.layers.model.graph_sizes if size >= tokens]:
            return min(larger)
        step = next((step for most, step in _PADDING_UP_TO if tokens <= most), LARGEST_PADDING)
        return -(-tokens // step) * step

    @functools.cached_property
    def shown_padding(self) -> int | None:
        """Returns the padded rows of a captured GEMM, or of attention between a graph's pieces."""
        assert self.batch is not None
        for launch, role in zip(self.traced, self.roles, strict=True):
            if launch.op and launch.is_replayed and (gemm := traced_description(launch.op).gemm):
                return gemm.m
            if launch.op and role == "attention" and "unified_" in launch.op.name:
                queries = costs.tensor_at(launch.op, 0)
                if queries and queries.dims[0] >= self.batch.tokens:
                    return queries.dims[0]
        return None


def _role_in(block: Block) -> Role | None:
    if isinstance(block, Mlp):
        return None
    if isinstance(block, Experts):
        return "experts"
    return "attention" if isinstance(block, CachedBlock) else "linear attention"


def _role(launch: Launch) -> Role:
    """Returns a kernel's role. An unknown kernel has that of its op, if that is attention."""
    role = role_of(launch.kernel)
    return "attention" if role == "other" and is_within_attention(launch) else role


def is_within_attention(launch: Launch) -> bool:
    return launch.op is not None and role_of(launch.op.name) == "attention"


def _runs_of(roles: Sequence[Role]) -> Iterator[Run]:
    run, gemms = None, 0
    for position, role in enumerate(roles):
        if role in ANCHORS:
            if run is None or run.role != role:
                yield (run := Run(role, []))
            run.positions.append(position)
            gemms = 0
        elif run and role == ANCHORS[run.role]:
            run.positions.append(position)
        elif run:
            gemms += role == "gemm"
            # Shared experts can run beside the routed ones, so GEMMs do not end those.
            has_moved_on = gemms >= _GEMMS_BETWEEN_LAYERS and run.role != "experts"
            if has_moved_on or role in ("norm", "reduction", "cache write"):
                run = None
