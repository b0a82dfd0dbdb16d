"""The command palette: the actions of the screen and its table, and the themes, by name."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from textual.app import App, SystemCommand
from textual.screen import Screen

from rocmtune.tui import keys
from rocmtune.tui.browsable_table import BrowsableTable


def commands_of(
    app: App[Any], screen: Screen[Any], keymap: dict[str, str], themes: list[str]
) -> Iterator[SystemCommand]:
    table = screen.focused if isinstance(screen.focused, BrowsableTable) else None
    for owner, bindings in ((screen, getattr(screen, "KEYS", [])), (table, keys.TABLE)):
        for binding in keys.bindings_in(bindings) if owner else ():
            if binding.tooltip and binding.id != "palette":
                key = keys.shown(keys.keys_of(binding, keymap)[0])
                action = partial(app.run_action, binding.action, owner)
                remark = f"{key}  (console.toml calls it {binding.id})".replace("[", "\\[")
                yield SystemCommand(binding.tooltip, remark, action)
    for name in themes:
        yield SystemCommand(
            f"Theme: {name}", "until you leave", partial(setattr, app, "theme", name)
        )
