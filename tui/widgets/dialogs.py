"""This module holds the help, the questions and the forms that open over a screen."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Horizontal, VerticalScroll
from textual.screen import ModalScreen
from textual.widget import Widget
from textual.widgets import Input, Label, OptionList, Select, Static

from rocmtune.core.errors import RocmtuneError
from rocmtune.core.io.display import printable

T = TypeVar("T")

_MOST_SPACED_FIELDS = 7


class Dialog(ModalScreen[T | None], Generic[T]):
    """A dialog is a titled frame over a screen. Escape closes it with None."""

    BINDINGS: ClassVar[list[BindingType]] = [("escape", "dismiss")]

    def __init__(self, title: str) -> None:
        super().__init__()
        self._title = title

    def frame(self, *, can_focus: bool = False) -> VerticalScroll:
        frame = VerticalScroll(classes="dialog", can_focus=can_focus)
        frame.border_title = Text(printable(self._title))
        return frame


class TextDialog(Dialog[None]):
    """This dialog shows a text until it is closed."""

    BINDINGS: ClassVar[list[BindingType]] = [("question_mark,q,enter", "dismiss")]

    def __init__(self, title: str, text: str) -> None:
        super().__init__(title)
        self._text = text

    def compose(self) -> ComposeResult:
        with self.frame(can_focus=True):
            yield Static(Text(printable(self._text)))


def help_dialog(rows: Sequence[tuple[str, str]], legend: str = "") -> TextDialog:
    lines = [f"{keys:<16} {meaning}" for keys, meaning in rows]
    return TextDialog("Keys (esc closes)", "\n".join([*lines, "", legend]).strip())


class PromptDialog(ModalScreen[str | None]):
    """This dialog takes one line in the footer's place, over a screen that stays in view."""

    BINDINGS: ClassVar[list[BindingType]] = [("escape", "dismiss")]

    def __init__(self, label: str, text: str, while_typing: Callable[[str], None] | None) -> None:
        super().__init__()
        self._label, self._text, self._while_typing = label, text, while_typing

    def compose(self) -> ComposeResult:
        with Horizontal():
            yield Label(self._label)
            yield Input(self._text, "words, !word or a rule; enter keeps it", compact=True)

    def on_input_changed(self, event: Input.Changed) -> None:
        if self._while_typing:
            self._while_typing(event.value)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self.dismiss(event.value)


class QuestionDialog(Dialog[bool]):
    """This dialog asks a question, and closes with True for yes."""

    BINDINGS: ClassVar[list[BindingType]] = [("y,enter", "dismiss(True)"), ("n,q", "dismiss")]

    def __init__(self, question: str) -> None:
        super().__init__("y or enter: yes; n or esc: no")
        self._question = question

    def compose(self) -> ComposeResult:
        with self.frame():
            yield Static(Text(printable(self._question)))


class _EitherDialog(Dialog[bool]):
    """This dialog closes with True for its first answer, False for its second, or else None."""

    QUESTION: ClassVar[str]
    ANSWERS: ClassVar[tuple[str, str, str]]

    def compose(self) -> ComposeResult:
        with self.frame():
            yield Static(self.QUESTION)
            yield OptionList(*self.ANSWERS, compact=True)

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss((True, False, None)[event.option_index])

    def action_answer(self, is_the_first: bool) -> None:
        self.dismiss(is_the_first)


class LeaveDialog(_EitherDialog):
    """This dialog closes with whether to keep tuning, or with None to stay in the console."""

    BINDINGS: ClassVar[list[BindingType]] = [("k,y,q", "answer(True)"), ("s,n", "answer(False)")]
    QUESTION = "Keep tuning after you leave? Either way, the same command carries on."
    ANSWERS = ("k    Keep tuning in the background", "s    Stop tuning", "esc  Stay here")


class SampleDialog(_EitherDialog):
    """This dialog closes with whether to play a sample, or with None to leave it closed."""

    BINDINGS: ClassVar[list[BindingType]] = [("p,P", "answer(True)"), ("r", "answer(False)")]
    QUESTION = "This is a recording of a real session. It needs no GPU."
    ANSWERS = ("p    Play it from its start", "r    Show its results", "esc  Go back")


@dataclass(frozen=True)
class Field:
    """A field is one line of a form. It is a list to pick from if it has `choices`."""

    name: str
    value: str = ""
    placeholder: str = ""
    choices: Sequence[str] = ()
    label: str | None = None

    def row(self) -> Horizontal:
        """Returns the field's label beside its input or its list."""
        label = Label(Text(printable(self.label or self.name[0].upper() + self.name[1:])))
        if not self.choices:
            typed = Input(self.value, self.placeholder, compact=True, id=self.name)
            return Horizontal(label, typed, classes="field")
        options = [(Text(choice), choice) for choice in self.choices]
        first = self.value or self.choices[0]
        picked = Select(options, value=first, allow_blank=False, compact=True, id=self.name)
        return Horizontal(label, picked, classes="field")


def values_in(form: Widget) -> dict[str, str]:
    """Returns what each field of a form holds, by its name."""
    typed = {widget.id or "": widget.value.strip() for widget in form.query(Input)}
    return typed | {widget.id or "": str(widget.value) for widget in form.query(Select)}


class FormDialog(Dialog[T]):
    """A form closes with what `submit` returns for its values.

    It stays open, with what was typed, for as long as `submit` refuses them.
    """

    AUTO_FOCUS = "Input"

    def __init__(
        self,
        title: str,
        fields: Sequence[Field],
        hint: str,
        submit: Callable[[dict[str, str]], T],
    ) -> None:
        super().__init__(title)
        self.set_class(len(fields) > _MOST_SPACED_FIELDS or any(f.label for f in fields), "-dense")
        self._fields = fields
        self._hint = hint
        self._submit = submit

    def compose(self) -> ComposeResult:
        with self.frame():
            yield from (field.row() for field in self._fields)
            yield Static(Text(printable(self._hint)), classes="hint")
            yield Static(classes="problem")

    def on_select_changed(self, event: Select.Changed) -> None:
        # Enter then submits, where it would otherwise open the list again.
        self.query(Input).first().focus()

    async def on_input_submitted(self) -> None:
        problem = self.query_one(".problem", Static)
        problem.update("")
        try:
            result = await asyncio.to_thread(self._submit, values_in(self))
        except (RocmtuneError, OSError) as error:
            problem.update(Text(printable(str(error))))
        else:
            self.dismiss(result)
