"""The one table of keys. The bindings, the footer and the help all come from it."""

from textual.binding import Binding, BindingType


def _key(keys: str, action: str, label: str, meaning: str, *, show: bool = False) -> Binding:
    display = {"question_mark": "?", "escape": "esc"}.get(keys.split(",")[0])
    return Binding(keys, action, label, show, display, tooltip=meaning, id=action)


_SHARED: list[BindingType] = [
    _key("question_mark", "help", "help", "Show these keys", show=True),
    _key("p", "pause_session", "pause", "Pause, resume or restart the session", show=True),
    _key("h", "mark('pause')", "hold", "Pause or resume only the selection", show=True),
    _key("x", "mark('prune')", "prune", "Prune or restore the selection", show=True),
    _key("b", "mark('pin')", "pin", "Pin or unpin the selection", show=True),
    _key("r", "prune_by_rule", "rule", "Prune a region, such as block_m=16 or tp=1"),
    _key("z,u", "undo", "undo", "Undo the last pause, prune or pin", show=True),
    _key("e", "export", "export", "Export CSV, your stack's files, or a launch script", show=True),
    _key("f", "zoom", "zoom", "Fill the screen with this panel, or go back"),
    _key("escape", "back", "back", "Leave the zoom; otherwise follow the tuning again"),
    _key("enter", "open", "open", "Show the target's trials, or the trial's details"),
    _key("a", "switch_axis(0)", "across", "Put another metric across the Pareto plot"),
    _key("v", "switch_axis(1)", "up", "Put another metric on its vertical axis"),
    _key("q", "leave", "leave", "Leave, and choose whether tuning goes on", show=True),
    *(Binding(str(number), f"focus_panel({number})", show=False) for number in range(1, 6)),
]

SESSION: list[BindingType] = [
    *_SHARED,
    _key("6", "focus_panel(6)", "roof", "Show the roofline; + and - magnify it", show=True),
    _key("7", "focus_panel(7)", "pareto", "Show the target's Pareto plot in its place"),
]

SERVER: list[BindingType] = [
    *_SHARED,
    _key("m", "edit", "edit", "Modify the trial's settings, and queue the result", show=True),
    _key("c", "compare", "compare", "Compare others with this trial, or the baseline again"),
    _key("6", "focus_panel(6)", "log", "Show the server's own log"),
]

_OF_A_PLAN = {"help", "zoom", "switch_axis(0)", "switch_axis(1)"}
PLAN: list[BindingType] = [
    *(each for each in _SHARED if isinstance(each, Binding) and each.id in _OF_A_PLAN),
    _key("e", "export", "export", "Export CSV, a launch script or a run file", show=True),
    _key("enter", "open", "details", "Show the estimate and its launch command", show=True),
    _key("escape", "back", "back", "Leave the zoom"),
    _key("q", "leave", "leave", "Leave", show=True),
    *(Binding(str(number), f"focus_panel({number})", show=False) for number in range(1, 4)),
]

_OF_PHASES = {"help", "pause_session", "zoom", "back", "leave"}
PHASES: list[BindingType] = [
    *(each for each in _SHARED if isinstance(each, Binding) and each.id in _OF_PHASES),
    _key("s", "skip", "skip/redo", "Skip the selected phase, or run an ended one again", show=True),
    _key("enter", "open", "open", "Show the phase's trials or details; q comes back", show=True),
    _key("e", "export", "export", "Export the bundle, or the search's CSV", show=True),
    *(Binding(str(number), f"focus_panel({number})", show=False) for number in range(1, 6)),
]

TABLE: list[BindingType] = [
    Binding("up,k", "move(-1)", show=False),
    Binding("down,j", "move(1)", show=False),
    Binding("pageup", "page(-1)", show=False),
    Binding("pagedown", "page(1)", show=False),
    Binding("home,g", "jump(0)", show=False),
    Binding("end,G", "jump(-1)", show=False),
]

PLOT: list[BindingType] = [
    Binding("up,k", "step(-1, False)", show=False),
    Binding("down,j", "step(1, False)", show=False),
    Binding("left", "step(-1, True)", show=False),
    Binding("right", "step(1, True)", show=False),
    Binding("plus,equals_sign", "magnify(3)", show=False),
    Binding("minus", "magnify(0.3333)", show=False),
]

HOME: list[BindingType] = [
    _key("enter", "open", "open", "Open the selected entry", show=True),
    _key("n", "new_run", "new run", "Tune other shapes, a trace or a run file", show=True),
    _key("s", "new_server_run", "new server run", "Tune a server from its command", show=True),
    _key("o", "optimize", "optimize", "Optimize, profile or verify a server", show=True),
    _key("question_mark", "help", "help", "Show these keys", show=True),
    _key("q", "app.quit", "leave", "Leave", show=True),
]

_MOVING = [
    ("tab, 1 2 3 …", "Go to a panel"),
    ("j k g G, arrows", "Move in a table, or from point to point"),
]


def help_rows(bindings: list[BindingType]) -> list[tuple[str, str]]:
    rows = [
        (binding.key_display or binding.key.replace(",", ", "), binding.tooltip)
        for binding in bindings
        if isinstance(binding, Binding) and binding.tooltip
    ]
    return rows + (_MOVING[1:] if bindings is HOME else _MOVING)
