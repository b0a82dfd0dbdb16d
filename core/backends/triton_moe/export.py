"""The JSON files of vLLM's and SGLang's fused-MoE kernel.

Both take the entry nearest to the token count, so a file of winners alone would apply them to every
count. Each file therefore spells out today's choice wherever no winner holds.
"""

import bisect
import functools
import itertools
import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from rocmtune.core.backends import token_ranges
from rocmtune.core.backends.export import FILE_SUFFIXES, Deployment, Pick, exported, plain_name
from rocmtune.core.errors import InputError
from rocmtune.core.session.records import Params
from rocmtune.core.session.state import Session

CONSUMERS = ("moe_json",)
REACH = 1.5
"""A winner holds for the counts within this factor of its own, unless another is nearer."""


def configs(session: Session, picks: Sequence[Pick], output: Path) -> Deployment:
    if output.suffix.lower() in FILE_SUFFIXES:
        raise InputError("the stack finds its MoE file by name, so give a folder as the output")
    environment = session.run.environment
    assert environment is not None
    deployment, folder = Deployment(), output
    if environment.stack == "sglang":
        version = environment.toolchain["triton"].replace(".", "_")
        folder = output / "configs" / plain_name(f"triton_{version}")
        deployment.activation.append(exported("SGLANG_MOE_CONFIG_DIR", output))
        deployment.warnings.append(
            "SGLang reads no other MoE file once SGLANG_MOE_CONFIG_DIR is set"
        )
    else:
        deployment.activation.append(exported("VLLM_TUNED_CONFIG_FOLDER", output))
    layers: dict[str, list[Pick]] = defaultdict(list)
    for pick in picks:
        layers[plain_name(pick.discovery.facts["file"])].append(pick)
    for name, its_picks in layers.items():
        today = its_picks[0].discovery.facts["today"]
        measured = {int(p.target.spec["M"]): p.winner for p in its_picks if p.standing.measured}
        wins = {tokens: winner.params if winner else None for tokens, winner in measured.items()}
        up, down = (entries([(first, each[i]) for first, each in today], wins) for i in (0, -1))
        deployment.files[folder / name] = json.dumps(up, indent=4) + "\n"
        for pick in its_picks:
            if pick.winner:
                gets_it = functools.partial(
                    _holds_at, token_ranges.token_count_of(pick), sorted(wins)
                )
                deployment.reach[pick.target.id] = token_ranges.to_check(pick, [], gets_it)
        if down != up:
            down_name = f"{name.removesuffix('.json')}_down.json"
            deployment.files[folder / down_name] = json.dumps(down, indent=4) + "\n"
    for variable in ("VLLM_TUNED_CONFIG_FOLDER", "SGLANG_MOE_CONFIG_DIR"):
        if Path(before := environment.stack_setup.get(variable) or output) != output:
            deployment.warnings.append(
                f"{before} will no longer be read; copy its other layers' files"
            )
    return deployment


def _nearest(counts: Sequence[int], tokens: int) -> int | None:
    """The measured count whose result holds for that many tokens."""
    near = [count for count in counts if count / REACH <= tokens <= count * REACH]
    return min(near, key=lambda count: abs(count - tokens), default=None)


def _holds_at(count: int, counts: Sequence[int], tokens: int) -> bool:
    return _nearest(counts, tokens) == count


def entries(
    today: Sequence[tuple[int, Params]], wins: dict[int, Params | None]
) -> dict[int, Params]:
    """`today` has each count from which the stack's choice changes; `wins`, the measured counts."""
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
