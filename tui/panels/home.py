"""This module holds the first screen's panels: what to start, the machine, and the sessions."""

import datetime
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rocmtune.core.engine.machine import Machine
from rocmtune.core.engine.recent_results import Result
from rocmtune.core.io.display import UNKNOWN
from rocmtune.core.session.records import Reading
from rocmtune.tui.text import Piece, Tone, bar, tone_of
from rocmtune.tui.widgets.panel import Panel, ScreenState, TextPanel
from rocmtune.tui.widgets.table import Column, Table
from rocmtune.tui.widgets.table_panel import TablePanel

_GIB = 1 << 30
_WIDTH_FOR_REMARKS = 60
_WIDTH_FOR_STATES = 100
_WIDTH_FOR_HARDWARE = 140
_GPUS_WITH_A_LINE_EACH = 4
_WIDTH_OF_A_GPU = 18
_LONGEST_GAUGE = 40


@dataclass(frozen=True)
class Workflow:
    """A workflow is one of the things that can be started from the first screen."""

    action: str
    title: str
    remark: str
    description: str
    command: str
    """This does the same from a shell."""
    steps: Sequence[str] = ()
    key: str = ""


@dataclass(frozen=True)
class Listed:
    """This is what is known of a session at once, before its result has been worked out."""

    folder: Path
    is_a_sample: bool
    state: str
    hardware: str = ""
    created_at: float | None = None


@dataclass
class HomeState(ScreenState):
    """The state of the first screen holds its workflows, the machine and the sessions."""

    workflows: Sequence[Workflow]
    sessions: Sequence[Listed] = ()
    results: dict[Path, Result] = field(default_factory=dict)
    machine: Machine | None = None
    workflow: Workflow | None = None
    session: Listed | None = None
    """These two are the selected rows of the lists."""


class StartPanel(Table, Panel[HomeState]):
    """This panel lists what can be started."""

    ID = "start"
    TITLE = "Start"

    def __init__(self) -> None:
        super().__init__(has_header=False)

    def show(self, state: HomeState) -> None:
        def cells_of(index: int) -> list[Piece]:
            each = state.workflows[index]
            return [(each.key, "primary"), (each.title, "strong"), (each.remark, "faint")]

        columns = [Column("", 1), Column("", 24), Column("")]
        shown = columns if self.size.width >= _WIDTH_FOR_REMARKS else columns[:2]
        self.set_rows(shown, range(len(state.workflows)), cells_of)
        state.workflow = state.workflows[self.selected or 0]


class SessionsPanel(TablePanel[HomeState]):
    """This panel lists the recent sessions and then the samples, each with its result."""

    ID = "sessions"
    TITLE = "Sessions"

    _listed: object = None
    _rows = range(0)

    def show(self, state: HomeState) -> None:
        width = self.size.width
        longest = max((len(each.folder.name) for each in state.sessions), default=0)
        columns = [
            Column("session", min(longest, width // 3)),
            Column("started", 11),
            *([Column("state", 8)] if width >= _WIDTH_FOR_STATES else []),
            *([Column("hardware", 28)] if width >= _WIDTH_FOR_HARDWARE else []),
            Column("result"),
        ]

        def cells_of(index: int) -> list[Piece]:
            cells = _cells_of(state.sessions[index], state, with_state=width < _WIDTH_FOR_STATES)
            return [cells[column.title] for column in columns]

        # New ids make the table filter and sort again.
        if (listed := (state.sessions, dict(state.results))) != self._listed:
            self._listed, self._rows = listed, range(len(state.sessions))
        self.set_rows(columns, self._rows, cells_of)
        state.session = None if self.selected is None else state.sessions[self.selected]


def _cells_of(listed: Listed, state: HomeState, *, with_state: bool) -> dict[str, Piece]:
    result = state.results.get(listed.folder)
    now = result.state if result else listed.state
    text, tone = _outcome_of(result)
    if with_state and now != "finished":
        text, tone = f"{now}: {text}", tone_of(now)
    return {
        "session": (listed.folder.name, "plain"),
        "started": ("sample", "accent") if listed.is_a_sample else (_day(listed), "faint"),
        "state": (now, tone_of(now)),
        "hardware": (listed.hardware, "faint"),
        "result": (text, tone),
    }


def _outcome_of(result: Result | None) -> Piece:
    if result is None:
        return "reading…", "faint"
    return result.outcome, "success" if result.has_a_gain else "plain"


def _day(listed: Listed) -> str:
    if listed.created_at is None:
        return ""
    then = datetime.datetime.fromtimestamp(listed.created_at).astimezone()
    is_today = then.date() == datetime.datetime.now().astimezone().date()
    return f"today {then:%H:%M}" if is_today else f"{then:%Y-%m-%d}"


class AboutPanel(TextPanel[HomeState]):
    """This panel describes the selected workflow."""

    ID = "about"
    TITLE = "About"

    def show(self, state: HomeState) -> None:
        if workflow := state.workflow:
            self.set_title(workflow.title)
            self.set_text(_description_of(workflow, is_whole=self.content_size.height > 4))


class ResultsPanel(TextPanel[HomeState]):
    """This panel gives the selected session's results."""

    ID = "results"
    TITLE = "Results"

    def show(self, state: HomeState) -> None:
        listed = state.session
        if listed is None:
            self.set_title(self.TITLE)
            self.set_text([("No session is selected.", "faint")])
            return
        result = state.results.get(listed.folder)
        subject = f"{result.subject}, " if result and result.subject else ""
        origin = "recorded" if listed.is_a_sample else "started"
        where = f"\n{subject}{origin} {_day(listed)}, {listed.hardware}" if listed.hardware else ""
        self.set_title(f"Results of {listed.folder.name}")
        self.set_text(
            [
                _outcome_of(result),
                (where, "plain"),
                (f"\n{listed.folder}\n\n", "faint"),
                (result.status if result else "", "plain"),
            ]
        )


def _description_of(workflow: Workflow, *, is_whole: bool) -> Iterator[Piece]:
    yield workflow.description, "plain"
    if is_whole:
        yield "\n" if workflow.steps else "", "plain"
        for number, step in enumerate(workflow.steps, start=1):
            yield from ((f"\n{number}  ", "primary"), (step, "plain"))
        yield from (("\n\nFrom a shell:  ", "faint"), (workflow.command, "accent"))


class MachinePanel(TextPanel[HomeState]):
    """This panel shows the machine's GPUs, how busy each is, and the software that is installed."""

    ID = "machine"
    TITLE = "This machine"
    FOLLOWS_THE_CURSOR = False

    def show(self, state: HomeState) -> None:
        machine = state.machine or Machine()
        lines = [*_hardware_lines(machine), *(_software_lines(machine) if state.machine else ())]
        width, height = self.content_size
        has_room = len(machine.readings) <= max(_GPUS_WITH_A_LINE_EACH, height - len(lines))
        in_a_line = 1 if has_room else max(1, min(2, width // _WIDTH_OF_A_GPU))
        for first in range(0, len(machine.readings), in_a_line):
            readings = machine.readings[first : first + in_a_line]
            lines.append([piece for each in readings for piece in _gauge(each, width // in_a_line)])
        if machine.problem:
            lines.insert(1, [(machine.problem, "warning")])
        newline: Piece = ("\n", "plain")
        self.set_text([piece for line in lines for piece in (newline, *line)][1:])


def _hardware_lines(machine: Machine) -> Iterator[list[Piece]]:
    environment = machine.environment
    if environment is None:
        yield [("No GPU can be used", "error") if machine.problem else ("Looking…", "faint")]
        return
    memory = f"{environment.memory_bytes / _GIB:.0f} GiB"
    if environment.kind == "cpu":
        yield [("No GPU", "warning"), (", so tuning runs on the CPU", "plain")]
        yield [("CPU    ", "faint"), (environment.name, "plain")]
        yield [("       ", "faint"), (f"{environment.compute_units} cores, {memory}", "plain")]
        return
    count = len(environment.devices) + len(environment.other_devices)
    traits = ", ".join(filter(None, [environment.arch, memory, environment.partition]))
    yield [(f"{count} x {environment.name}", "strong"), (f"  {traits}", "faint")]


def _software_lines(machine: Machine) -> Iterator[list[Piece]]:
    def listed(versions: dict[str, str]) -> str:
        # A build's local suffix, such as +rocm7.0.git1a2b3c, would crowd out the rest.
        short = {name: ".".join(v.partition("+")[0].split(".")[:3]) for name, v in versions.items()}
        return ", ".join(f"{name} {v}".strip() for name, v in short.items())

    yield [("Stack  ", "faint"), (listed(machine.stacks) or "no vLLM, SGLang or ATOM", "plain")]
    yield [("With   ", "faint"), (listed(machine.libraries) or "no torch", "plain")]


def _gauge(reading: Reading, width: int) -> list[Piece]:
    """Returns a GPU's name and how busy it is, with as many other sensors as fit the width."""
    metrics = reading.metrics

    def value(name: str, scale: float = 1) -> str:
        return f"{metrics[name] / scale:.0f}" if name in metrics else UNKNOWN

    memory = f"{value('memory_used_bytes', _GIB):>3}/{value('memory_total_bytes', _GIB)} GiB"
    sensors = [memory, f"{value('temperature_c'):>3}°C", f"{value('power_w'):>4} W"]
    name, text = f"{reading.name:<5} ", f" {value('utilisation_percent'):>3}%  "
    for sensor in sensors:
        if len(text) + len(sensor) + _WIDTH_OF_A_GPU > width:
            break
        text += f"{sensor}  "
    share = metrics.get("utilisation_percent", 0) / 100
    tone: Tone = "primary" if share else "faint"
    gauge = bar(share, max(1, min(_LONGEST_GAUGE, width - len(name) - len(text))))
    return [(name, "faint"), (gauge, tone), (text, "plain")]
