"""This module lists the kernels that `collect` times, on a grid to interpolate over."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rocmtune.core.estimate import operations
from rocmtune.core.estimate.architecture import Architecture
from rocmtune.core.estimate.operations import Op, Sharding
from rocmtune.core.kernels.registry import COLLECTIVES

TOKENS = tuple(2**power for power in range(15))
CONTEXTS = tuple(2**power for power in range(8, 15))
KINDS = ("gemm", "attention", "moe", "rms_norm", "collectives")
_MOST_SEQUENCES = 512
_MOST_KV_BYTES_OF_A_LAYER = 2 << 30


@dataclass(frozen=True)
class Collection:
    """A collection says which kinds of kernel to time, and at which sizes."""

    tp_sizes: Sequence[int] = (1,)
    tokens: Sequence[int] = TOKENS
    contexts: Sequence[int] = CONTEXTS
    kinds: Sequence[str] = KINDS
    weights: str | None = None
    ep: bool = False


def ops_of(model: Architecture, wanted: Collection) -> list[Op]:
    """Returns each op that the collection needs timed, once.

    Collectives come last, so that their ranks do not sit on the GPUs while the rest is timed.
    """
    found = dict.fromkeys(op for tp in wanted.tp_sizes for op in _of_a_rank(model, wanted, tp))
    kept = [op for op in found if _kind_of(op) in wanted.kinds]
    return sorted(kept, key=lambda op: op.sizes[0] if op.family in COLLECTIVES else 0)


def _kind_of(op: Op) -> str:
    if op.family in COLLECTIVES:
        return "collectives"
    return "attention" if op.family.endswith("attention") else op.family


def _of_a_rank(model: Architecture, wanted: Collection, tp: int) -> Iterator[Op]:
    shardings = [Sharding(tp, tp, False, "bf16")]
    if wanted.ep and model.experts and tp > 1:
        shardings += [Sharding(tp, tp, True, "bf16"), Sharding(1, tp, True, "bf16")]
    for sharding in shardings:
        for tokens in wanted.tokens:
            sampled = min(tokens, _MOST_SEQUENCES)
            yield from dict(operations.per_token(model, sharding, tokens, sampled, 1))
        for context in wanted.contexts:
            yield from dict(operations.prefill(model, sharding, context))
            for batch in [count for count in wanted.tokens if count <= _MOST_SEQUENCES]:
                work = operations.decode(model, sharding, batch, context)
                yield from (op for op, _ in work if op.bytes <= _MOST_KV_BYTES_OF_A_LAYER)
