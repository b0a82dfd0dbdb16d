"""This module holds the one form that starts any session, after it has shown what it will do."""

import asyncio
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import ClassVar, TypeVar

from rich.table import Table as Grid
from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Input, OptionList, Select, Static

from rocmtune.core.client.given_text import Given, understand
from rocmtune.core.client.new_session import TuneRequest
from rocmtune.core.engine.launch import Launched
from rocmtune.core.engine.preview import Preview
from rocmtune.core.errors import RocmtuneError
from rocmtune.core.io.display import printable
from rocmtune.sample_sessions import DEMO_NAME
from rocmtune.tui.screens.start_options import MEANINGS, Proposal, fields_for, propose
from rocmtune.tui.text import Piece, styled
from rocmtune.tui.widgets.dialogs import Field, values_in
from rocmtune.tui.widgets.path_input import PasteInput, completions_of

T = TypeVar("T")
Row = tuple[Piece, Piece]

_FILES_LISTED = 200
_SERVERS = [
    ("A command", "vllm serve org/model -tp 8"),
    ("A script or a manifest", "serve.sh, compose.yaml"),
    ("A run file", "run.toml"),
]
_KERNELS = [
    ("A profiler's trace", "trace.json.gz"),
    ("Shapes", "shapes.csv, gemm:M=8,N=4096,K=4096, demo"),
    ("A model", "org/model, config.json"),
]
_PROMISE: list[Row] = [
    (("", "plain"), ("", "plain")),
    (("Then", "primary"), ("see what will happen, before anything starts", "plain")),
]


class GuidedStart(ModalScreen[Launched | None]):
    """This screen takes a paste or a path, shows what it understood, and starts that.

    Enter starts only what is on show. If anything has been typed since, it reads it again first.
    """

    AUTO_FOCUS = "#given"
    HORIZONTAL_BREAKPOINTS = [(0, "-stacked"), (110, "-beside")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "leave"),
        Binding("tab", "complete"),
        Binding("down", "move(1)"),
        Binding("up", "move(-1)"),
        Binding("pagedown", "scroll(1)"),
        Binding("pageup", "scroll(-1)"),
    ]
    DEFAULT_CSS = """
    GuidedStart #guide {
        width: 124; max-width: 100%; height: 40; max-height: 100%; background: $background;
    }
    GuidedStart .panel { padding: 0 1; }
    GuidedStart #question { height: 3; }
    GuidedStart #answer { height: 1fr; }
    GuidedStart #understood { height: 1fr; }
    GuidedStart #files, GuidedStart #files:focus { height: 1fr; max-height: 100%; }
    GuidedStart #options {
        height: auto; max-height: 4; layout: grid; grid-size: 2; grid-rows: 1; grid-gutter: 0 2;
        overflow-y: auto;
    }
    GuidedStart.-stacked #options:focus-within { max-height: 11; }
    GuidedStart #options, GuidedStart.-read #files { display: none; }
    GuidedStart.-read #options { display: block; }
    GuidedStart.-beside #answer { layout: horizontal; }
    GuidedStart.-beside #understood { width: 1fr; }
    GuidedStart.-beside #files, GuidedStart.-beside #options {
        width: 44; height: 100%; max-height: 100%; grid-size: 1;
    }
    GuidedStart #given { background: $background; background-tint: $background 0%; }
    GuidedStart #options Input:focus { background: $primary 30%; }
    GuidedStart #options Input:ansi:focus { background: ansi_default; text-style: underline; }
    GuidedStart #meaning { height: 1; padding: 0 1; display: none; }
    GuidedStart #keys { height: 1; padding: 0 1; background: $surface; }
    """

    def __init__(self, defaults: TuneRequest, goal: str, text: str = "") -> None:
        super().__init__()
        self._defaults, self._goal = defaults, goal
        self._input = PasteInput(
            text, "Paste a command, or type a path", compact=True, id="given", select_on_focus=False
        )
        self._files = OptionList(id="files", classes="panel")
        self._files.can_focus = False
        self._options = Container(id="options", classes="panel")
        self._understood = VerticalScroll(
            Static(), id="understood", classes="panel", can_focus=False
        )
        self._completions = completions_of(text)
        self._fields: Sequence[Field] = ()
        self._read: tuple[str, dict[str, str]] | None = None
        """The preview is of this text and these options."""
        self._proposal: Proposal | None = None
        self._activity = ""

    def compose(self) -> ComposeResult:
        question = Container(self._input, id="question", classes="panel")
        question.border_title = "What should be faster?"
        self._files.border_title, self._options.border_title = "Files", "Options"
        with Container(id="guide"):
            yield question
            yield Container(self._understood, self._files, self._options, id="answer")
            yield Static(id="meaning")
            yield Static(id="keys")

    def on_mount(self) -> None:
        self._show_the_choices()
        if self._input.value:
            self._go_on()

    def on_input_changed(self, event: Input.Changed) -> None:
        is_on_show = self._read and self._read[0] == self._input.typed
        if event.input is self._input and not is_on_show and not self._activity:
            self._show_the_choices()
        self._show_the_keys()

    def on_descendant_focus(self, event: events.DescendantFocus) -> None:
        line, meaning = self.query_one("#meaning", Static), MEANINGS.get(event.widget.id or "")
        line.display = meaning is not None
        line.update(styled(self.app.current_theme, (meaning or "", "primary")))

    def on_input_submitted(self) -> None:
        if self._files.highlighted is not None:
            name = self._completions.names[self._files.highlighted]
            self._type(name)
            if name.endswith("/"):
                return
        self._go_on()

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        if event.option_list is self._files:
            self.on_input_submitted()

    def on_select_changed(self, event: Select.Changed) -> None:
        if self._read and self._read[1].get(event.select.id or "") != event.value:
            # Enter then goes on, where it would otherwise open the list again.
            self._input.focus()
            self._go_on()

    def action_leave(self) -> None:
        # A session that is being started must not be left running unseen.
        if self._activity != "Starting":
            self.dismiss(None)

    def action_complete(self) -> None:
        """Completes the path as a shell does. If no more is certain, it steps through the files."""
        names, highlighted = self._completions.names, self._files.highlighted
        common = os.path.commonprefix(names)  # noqa: RUF071 - these are names, not paths
        if self.has_class("-read"):
            self.focus_next()
        elif highlighted is not None:
            self._type(names[highlighted])
        elif names and self._completions.text_with(common) != self._input.value:
            self._type(common)
        else:
            self.action_move(1)

    def action_move(self, step: int) -> None:
        if self.has_class("-read"):
            self.focus_next() if step > 0 else self.focus_previous()
        elif step > 0:
            self._files.action_cursor_down()
        else:
            self._files.action_cursor_up()

    def action_scroll(self, pages: int) -> None:
        self._understood.scroll_relative(y=pages * self._understood.size.height, animate=False)

    def _type(self, name: str) -> None:
        self._input.value = self._completions.text_with(name)
        self._input.cursor_position = len(self._input.value)
        self._show_the_choices()

    def _typed(self) -> tuple[str, dict[str, str]]:
        return self._input.typed, values_in(self._options)

    def _go_on(self) -> None:
        if self._activity or not self._input.typed:
            return
        proposal = self._proposal if self._read == self._typed() else None
        self._activity = "Starting" if proposal else "Reading"
        self._show_the_keys()
        self.run_worker(self._start(proposal) if proposal else self._read_again())

    async def _read_again(self) -> None:
        text, self._proposal = self._input.typed, None
        self._files.highlighted = None
        self._show("Reading", [])
        if given := await self._attempt(lambda: understand(text, [DEMO_NAME])):
            await self._offer_the_options_of(given)
            self._read = text, values_in(self._options)
            values = defaultdict(str, self._read[1])
            self._proposal = await self._attempt(lambda: propose(given, values, self._defaults))
        if self._proposal:
            preview = self._proposal.preview
            # A small screen may not have room for every warning.
            count = f" ({len(preview.warnings)} warnings)" if preview.warnings[1:] else ""
            self._show(f"What will happen{count}", _rows_of(preview))
        self._activity = ""
        self._show_the_keys()

    async def _start(self, proposal: Proposal) -> None:
        if launched := await self._attempt(proposal.start):
            self.dismiss(launched)
        else:
            self._activity, self._proposal = "", None
            self._show_the_keys()

    async def _attempt(self, work: Callable[[], T]) -> T | None:
        """Does the work in a thread. If it is refused, this shows why and returns None."""
        try:
            return await asyncio.to_thread(work)
        except (RocmtuneError, OSError) as error:
            self._show("It cannot start yet", [(("Problem", "error"), (str(error), "plain"))])
            return None

    async def _offer_the_options_of(self, given: Given) -> None:
        fields = fields_for(given, self._goal)
        if fields != self._fields:
            self._fields = fields
            await self._options.remove_children()
            await self._options.mount_all(field.row() for field in fields)
        self.add_class("-read")

    def _show_the_choices(self) -> None:
        self.remove_class("-read")
        self._read, self._completions = None, completions_of(self._input.value)
        names = self._completions.names[:_FILES_LISTED]
        theme = self.app.current_theme
        self._files.set_options(
            styled(theme, (name, "primary" if name.endswith("/") else "plain")) for name in names
        )
        self._files.highlighted = None
        kinds = _KERNELS + _SERVERS if self._goal == "kernels" else _SERVERS + _KERNELS
        self._show(
            "What you can give", [*(((k, "plain"), (e, "faint")) for k, e in kinds), *_PROMISE]
        )
        self._show_the_keys()

    def _show(self, title: str, rows: Sequence[Row]) -> None:
        grid = Grid.grid(padding=(0, 2), expand=True)
        grid.add_column(no_wrap=True)
        grid.add_column(overflow="fold", ratio=1)
        for row in rows:
            grid.add_row(*(styled(self.app.current_theme, cell) for cell in row))
        self._understood.border_title = Text(printable(title))
        self._understood.query_one(Static).update(grid)
        self._understood.scroll_home(animate=False)

    def _show_the_keys(self) -> None:
        if not self.has_class("-read"):
            hints = {"enter": "preview", "tab": "complete", "up down": "pick a file"}
        else:
            is_ready = self._proposal and self._read == self._typed()
            hints = {"enter": "start" if is_ready else "preview again", "tab": "options"}
            hints["pgup pgdn"] = "scroll"
        pieces: list[Piece] = []
        for key, meaning in (hints | {"esc": "back"}).items():
            pieces += [(key, "accent"), (f" {meaning}   ", "plain")]
        if self._activity:
            pieces = [(f"{self._activity}…", "primary")]
        self.query_one("#keys", Static).update(styled(self.app.current_theme, *pieces))


def _rows_of(preview: Preview) -> list[Row]:
    # A long list would push the other facts off a small screen.
    facts = sorted(preview.facts, key=lambda fact: "\n" in fact[1])
    return [
        (("Task", "faint"), (preview.subject, "strong")),
        (("Time", "faint"), (preview.duration, "primary")),
        *((("Warning", "warning"), (text, "plain")) for text in preview.warnings),
        *(((label, "faint"), (text, "plain")) for label, text in facts),
    ]
