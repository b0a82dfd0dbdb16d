"""This is the one table of keys, from which bindings, footer, help and palette all come."""

from collections.abc import Iterable, Mapping, Sequence

from textual.binding import Binding, BindingType
from textual.keys import key_to_character


def _key(keys: str, name: str, action: str, meaning: str, footer: str | None = None) -> Binding:
    """Returns a binding that console.toml knows as `name`. `footer` is its label in the footer."""
    return Binding(keys, action, footer or name, footer is not None, tooltip=meaning, id=name)


def _panel_key(
    digit: str, name: str, panel_id: str, meaning: str, footer: str | None = None
) -> Binding:
    """Returns the key of a panel that a narrow screen hides, and that the help therefore lists."""
    return _key(digit, name, _focus_action(panel_id), meaning, footer)


def bindings_in(*tables: Iterable[BindingType]) -> list[Binding]:
    return [each for table in tables for each in table if isinstance(each, Binding)]


def _focus_action(panel_id: str) -> str:
    return f"focus_panel({panel_id!r})"


_HELP = _key("question_mark", "help", "help", "Show these keys", "help")
_PALETTE = _key("colon", "palette", "app.command_palette", "Find an action or a theme by name")
_LEAVE = _key("q", "leave", "leave", "Leave, or go back; asks whether tuning goes on", "leave")
_EXPORT = _key("e", "export", "export", "Export CSV, a report, or what your stack loads", "export")
_PAUSE = _key("p", "pause", "pause_session", "Pause, resume or restart the session", "pause")
_OPEN = _key("enter", "open", "open", "Go into the selection, or show its details")

_OF_PANELS: list[BindingType] = [
    _key("f", "zoom", "zoom", "Fill the screen with this panel, or go back"),
    _key("escape", "back", "back", "Drop marks, the filter, the zoom; then follow again"),
    Binding("slash", "filter", show=False, id="filter"),
    _PALETTE,
    _key("H", "home", "app.home", "Go to the first screen; tuning goes on"),
    _LEAVE,
]
_OF_A_SESSION: list[BindingType] = [
    _key("t", "add", "add", "Add time, trials or targets"),
    _key("C", "compare_sessions", "compare_sessions", "Compare this session with another"),
    _key("P", "play", "play", "Play the session back from its start, as a recording"),
    *_OF_PANELS,
]
_OF_TRIALS: list[BindingType] = [
    _HELP,
    _PAUSE,
    _key("h", "hold", "mark('pause')", "Pause or resume only the selection", "hold"),
    _key("x", "prune", "mark('prune')", "Prune or restore the selection", "prune"),
    _key("b", "pin", "mark('pin')", "Pin or unpin the selection", "pin"),
    _key("R", "retry", "retry", "Run the selected trial again, if it has failed"),
    _key("r", "rule", "prune_by_rule", "Prune a region, such as block_m=16 or tp=1"),
    _key("z,u", "undo", "undo", "Undo the last pause, prune or pin", "undo"),
    _EXPORT,
    _OPEN,
]
_AXES: list[BindingType] = [
    _key("a", "axis_across", "switch_axis(0)", "Put another metric across the Pareto plot"),
    _key("v", "axis_up", "switch_axis(1)", "Put another metric on its vertical axis"),
]

KERNELS: list[BindingType] = [
    *_OF_TRIALS,
    _panel_key("6", "roofline", "roofline", "Show the roofline; + and - magnify it", "roof"),
    _panel_key("7", "pareto", "pareto", "Show the target's Pareto plot"),
    *_AXES,
    *_OF_A_SESSION,
]
SERVER: list[BindingType] = [
    *_OF_TRIALS,
    _key("m", "edit", "edit", "Modify the trial's settings, and queue the result", "edit"),
    _key("c", "compare", "compare", "Compare others with this trial, or the baseline again"),
    _panel_key("6", "server_log", "server-log", "Show the server's own log"),
    _panel_key("7", "history", "history", "Show the best result over time"),
    *_AXES,
    *_OF_A_SESSION,
]
OPTIMIZE: list[BindingType] = [
    _HELP,
    _PAUSE,
    _key("s", "skip", "skip", "Skip the selected phase, or run an ended one again", "skip/redo"),
    _key("enter", "open", "open", "Show the phase's trials or details", "open"),
    _panel_key("6", "command_diff", "command-diff", "Show the changes to the command", "command"),
    _EXPORT,
    *_OF_A_SESSION,
]
PLAN: list[BindingType] = [
    _HELP,
    _key("e", "export", "export", "Export CSV, a launch script or a run file", "export"),
    _OPEN,
    *_AXES,
    *_OF_PANELS,
]
COMPARISON: list[BindingType] = [_HELP, _EXPORT, *_OF_PANELS]
OUTPUT: list[BindingType] = [
    *(_HELP, _EXPORT, _PALETTE, _LEAVE),
    Binding("escape", "leave", show=False, id="back"),
]

_SHARED_WITH_HOME = ("zoom", "back", "filter", "palette")
HOME: list[BindingType] = [
    _key("enter", "open", "open", "Start or open the selected entry", "open"),
    _key("o", "optimize", "start('optimize')", "Optimize, profile or verify a server"),
    _key("s", "new_server", "start('settings')", "Tune a server's settings"),
    _key(
        "n", "new_run", "start('kernels')", "Tune the kernels of a trace, a shape list or a model"
    ),
    _key("exclamation_mark", "command", "command", "Run any other rocmtune command"),
    _key("P", "play", "play", "Play the selected session back, as a recording", "play"),
    _key("C", "compare_sessions", "compare_sessions", "Compare two marked sessions", "compare"),
    *(each for each in _OF_PANELS if isinstance(each, Binding) and each.id in _SHARED_WITH_HOME),
    _HELP,
    _key("q", "leave", "app.quit", "Leave", "leave"),
]

MOVES: list[BindingType] = [
    Binding("up,k", "move(-1)", show=False, id="up"),
    Binding("down,j", "move(1)", show=False, id="down"),
    Binding("pageup", "page(-1)", show=False, id="page_up"),
    Binding("pagedown", "page(1)", show=False, id="page_down"),
    Binding("home,g", "jump(0)", show=False, id="top"),
    Binding("end,G", "jump(-1)", show=False, id="bottom"),
]

TABLE: list[BindingType] = [
    _key("slash", "filter", "filter", "Filter a table by words, !word, or a rule like tp>=4"),
    _key("greater_than_sign", "sort", "sort", "Sort it by the next column"),
    _key("I", "invert", "invert", "Turn its order round"),
    _key("space", "mark", "toggle_mark", "Mark a row, for a key to act on several"),
    _key("A", "mark_all", "mark_all", "Mark every row that is shown"),
    _key("w", "save_table", "save", "Write the rows that are shown as CSV"),
    _key("y", "copy", "copy", "Copy the row, through the terminal"),
    *MOVES,
]

PLOT: list[BindingType] = [
    Binding("up,k", "step(-1, False)", show=False, id="up"),
    Binding("down,j", "step(1, False)", show=False, id="down"),
    Binding("left", "step(-1, True)", show=False, id="left"),
    Binding("right", "step(1, True)", show=False, id="right"),
    Binding("plus,equals_sign", "magnify(3)", show=False, id="magnify"),
    Binding("minus", "magnify(0.3333)", show=False, id="shrink"),
]

_OF_A_RECORDING: list[BindingType] = [
    _HELP,
    _key("p", "pause", "play_or_pause", "Pause the recording, play on, or play again", "pause"),
    _key("comma", "step_back", "step_playback(-1)", "Go back by one result or event", "back"),
    _key("full_stop", "step", "step_playback(1)", "Go on by one result or event", "step"),
    _key("left_square_bracket", "slower", "change_speed(-1)", "Play more slowly", "slower"),
    _key("right_square_bracket", "faster", "change_speed(1)", "Play faster", "faster"),
    _key("q", "leave", "leave", "Leave the recording", "leave"),
]
_ONLY_LOOK = ("open", "play", "compare", "compare_sessions", "filter", "axis_across", "axis_up")


def while_playing(table: list[BindingType]) -> list[BindingType]:
    """Returns a session's keys for its playback, which refuses all that do more than look."""
    replaced = {each.id for each in bindings_in(_OF_A_RECORDING)}
    others: list[BindingType] = [
        each
        if each.id in _ONLY_LOOK or each in _OF_PANELS or each.action.startswith("focus_panel")
        else Binding(each.key, "refuse", show=False, id=each.id)
        for each in bindings_in(table)
        if each.id not in replaced
    ]
    return [*_OF_A_RECORDING, *others]


_SESSIONS = (KERNELS, SERVER, OPTIMIZE)
SCREENS = (*_SESSIONS, *map(while_playing, _SESSIONS), PLAN, COMPARISON, OUTPUT, HOME)


def with_panel_numbers(table: list[BindingType], panel_ids: Sequence[str]) -> list[BindingType]:
    """Returns a screen's table of keys, with each panel on the digit of its place in the list.

    A screen's only panel has no digit.
    """
    numbered = enumerate(panel_ids[:9] if len(panel_ids) > 1 else (), start=1)
    digits = {_focus_action(panel_id): str(number) for number, panel_id in numbered}
    named: list[BindingType] = [
        each.with_key(digits.pop(each.action)) if each.action in digits else each
        for each in bindings_in(table)
    ]
    return [*named, *(Binding(digit, action, show=False) for action, digit in digits.items())]


def reserved_digits(table: list[BindingType]) -> list[BindingType]:
    """Returns the panels' digits that console.toml cannot give to an action of this screen."""
    return [] if table is OUTPUT else [Binding(digit, "") for digit in "12345"]


def keys_of(binding: Binding, keymap: Mapping[str, str]) -> list[str]:
    """Returns a binding's keys, after the operator's changes."""
    return keymap.get(binding.id or "", binding.key).split(",")


def shown(key: str) -> str:
    """Returns a key's name as the help shows it."""
    character = key_to_character(key) or {"slash": "/", "backslash": "\\"}.get(key, "")
    is_visible = character.isprintable() and character.strip()
    return character if is_visible else {"escape": "esc"}.get(key, key)


def help_rows(
    bindings: Iterable[BindingType],
    keymap: Mapping[str, str],
    *,
    has_table: bool,
    has_numbers: bool,
) -> list[tuple[str, str]]:
    """Returns the keys and the meaning of each line of a screen's help."""

    def text_of(*names: str) -> str:
        listed = (each for each in bindings_in(TABLE) if each.id in names)
        return " ".join(shown(keys_of(each, keymap)[-1]) for each in listed)

    rows = [
        (", ".join(map(shown, keys_of(each, keymap))), each.tooltip)
        for each in bindings_in(bindings, TABLE if has_table else [])
        if each.tooltip
    ]
    moving = f"{text_of('up', 'down', 'top', 'bottom')}, arrows"
    rows.append((moving, "Move in a table, or from point to point"))
    if has_numbers:
        rows.append(("tab, 1 2 3 ...", "Go to a panel"))
    return rows
