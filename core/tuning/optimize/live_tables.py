"""Judges tuned tables inside a running server, so that one which gives nothing costs no launch.

The server takes each table away and back, and captures its graphs again each time. That can only
drop a change. One that looks good still needs its verdict from fresh launches.
"""

import math
from collections.abc import Mapping, Sequence

from rocmtune.core.io.display import first_line
from rocmtune.core.plug_in.live.tables import VARIABLES
from rocmtune.core.serving.adapters.adapter import number
from rocmtune.core.serving.live_channel import ChannelError
from rocmtune.core.session.optimization import Change
from rocmtune.core.session.server_run import UNSET
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.optimize import changes, time_plan
from rocmtune.core.tuning.optimize.context import PhaseContext
from rocmtune.core.tuning.optimize.facts import VerifyFacts
from rocmtune.core.tuning.server.budget import typical_launch_s
from rocmtune.core.tuning.server.lifecycle import LaunchError, Server, Steps

_ROUNDS = 2
# These only make the server load the plug-in.
_WITHOUT_EFFECT = ("PYTHONPATH", "VLLM_PLUGINS")


def to_judge(context: PhaseContext, applied: Sequence[Change]) -> list[Change]:
    """Returns those of a launch's changes that it can judge as it runs, and that are still due."""
    session, command = context.session, context.command
    by_role = command.by_role(changes.params_of(applied, ""))
    # Replicas that share their experts would all have to capture their graphs in step.
    can_switch = command.run.framework == "vllm" and number(by_role, "dp") == 1
    launches_left = context.phase.left_s / typical_launch_s(session)
    if not (session.settings.live_changes and can_switch):
        return []
    if launches_left < time_plan.FEWEST_TO_VERIFY + 2:
        return []
    tried = VerifyFacts.of(session).live_ratios
    return [
        change
        for change in applied
        if change.files and change.id not in tried
        if change.params.keys() <= {*VARIABLES, *_WITHOUT_EFFECT}
    ]


def note_a_try(context: PhaseContext, ratios: Mapping[int, Sequence[float]]) -> None:
    """Stores each change's ratios. One that is stored without any is not tried again either."""
    known = VerifyFacts.of(context.session).live_ratios
    VerifyFacts(live_ratios=known | {n: list(r) for n, r in ratios.items()}).add_to(context.phase)
    context.writer.save(context.phase)


def judge(
    context: PhaseContext,
    server: Server,
    applied: Sequence[Change],
    judged: Sequence[Change],
    load: float,
) -> Steps[None]:
    """Measures the server with all its changes, and without each of those that are judged."""
    objective, sides = context.command.run.objective, [None, *judged]
    ratios: dict[int, list[float]] = {change.id: [] for change in judged}
    left_out: Change | None = None
    context.say("judging the tables in the running server")
    try:
        for repeat in range(_ROUNDS):
            values = {}
            for side in reversed(sides) if repeat % 2 else sides:
                if side is not left_out:
                    left_out = side
                    rest = [change for change in applied if change is not side]
                    yield from server.take_tables(_variables(context, rest))
                _, result = yield from context.passes(server).measure(load)
                if result.disturbance:
                    raise ChannelError(f"its load met {result.disturbance}")
                values[side and side.id] = result.metrics[objective]
            for each, its_ratios in ratios.items():
                its_ratios.append(values[None] / values[each])
    except (ChannelError, LaunchError) as error:
        text = f"the tables need launches, as the server cannot switch them: {error}"
        context.writer.log(first_line(text), "warning")
        return
    note_a_try(context, ratios)
    for change in judged:
        context.writer.log(f"{change.name}: {text_of(ratios[change.id])}")


def _variables(context: PhaseContext, applied: Sequence[Change]) -> dict[str, str | None]:
    params = changes.params_of(applied, context.session.folder)
    values = {name: params.get(name, context.command.baseline_value(name)) for name in VARIABLES}
    return {name: None if value == UNSET else str(value) for name, value in values.items()}


def text_of(ratios: Sequence[float]) -> str:
    return f"in a running server it gave {' and '.join(f'{each:.3f}x' for each in ratios)}"


def hopeless(session: Session) -> dict[int, str]:
    """Returns, by change, why it deserves no launch: it never helped, or all help too little."""
    ratios = {each: found for each, found in VerifyFacts.of(session).live_ratios.items() if found}
    at_best = math.prod(max(1.0, *found) for found in ratios.values())
    return {
        each: f"{text_of(found)}, so no launch was spent on it"
        for each, found in ratios.items()
        if max(found) <= 1 or at_best <= 1 + session.settings.margin
    }
