"""This module reads the operator's preferences from the terminal, console.toml and the flags."""

import os
import re
import string
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

import platformdirs
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from textual.color import Color, ColorParseError
from textual.keys import Keys, key_to_character
from textual.theme import Theme

from rocmtune import themes
from rocmtune.core.errors import InputError
from rocmtune.core.io.files import read_toml
from rocmtune.core.serving.run_file import suggestion
from rocmtune.tui import keys

FORMAT_VERSION = 1
FILE_NAME = "console.toml"
_FEW_COLOURS = re.compile(r"linux|vt\d+|ansi|xterm|xterm-color|screen|tmux|rxvt|.*-(8|16)color")
_WITH_A_MODIFIER = re.compile(r"((ctrl|alt|shift)\+)+\w+")


@dataclass(frozen=True)
class Preferences:
    """The preferences hold the console's theme, keys, pace and character set."""

    theme: Theme = field(default_factory=lambda: themes.DARK)
    keymap: dict[str, str] = field(default_factory=dict)
    refresh_s: float | None = None
    """None lets the size of the terminal decide."""
    is_ascii: bool = False


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, defer_build=True)

    theme: str | None = None
    ascii: bool | None = None
    refresh: float | None = Field(None, ge=0.1, le=3600)
    colours: dict[str, str] = {}
    keys: dict[str, str | list[str]] = {}


def usual_path() -> Path:
    return Path(
        os.environ.get("ROCMTUNE_HOME") or platformdirs.user_config_path("rocmtune"), FILE_NAME
    )


def load(
    theme: str | None = None, refresh_s: float | None = None, *, is_ascii: bool = False
) -> Preferences:
    """Returns the preferences. `theme` is a name, or a file to read in place of the usual one."""
    is_a_file = theme is not None and theme not in themes.THEMES and theme.lower().endswith(".toml")
    path, name = (Path(str(theme)), None) if is_a_file else (usual_path(), theme)
    if name and name not in themes.THEMES:
        raise InputError(f"there is no theme {name!r}; {suggestion(name, list(themes.THEMES))}")
    found = Preferences(_for_this_terminal(), is_ascii=_lacks_unicode())
    if is_a_file or path.exists():
        found = _with_the_file(found, path)
    return Preferences(
        themes.THEMES[name] if name else found.theme,
        found.keymap,
        refresh_s or found.refresh_s,
        is_ascii or found.is_ascii,
    )


def _for_this_terminal() -> Theme:
    is_poor = _FEW_COLOURS.fullmatch(os.environ.get("TERM", "")) and not os.environ.get("COLORTERM")
    return themes.TERMINAL if is_poor or os.environ.get("NO_COLOR") else themes.DARK


def _lacks_unicode() -> bool:
    """Returns whether the locale or the output's encoding is known not to be Unicode.

    No locale at all counts as Unicode, since a container often sets none on a good terminal.
    """
    named = os.environ.get("LC_ALL") or os.environ.get("LC_CTYPE") or "utf"
    return not all("utf" in text.lower() for text in (named, sys.stdout.encoding or "utf"))


def _with_the_file(usual: Preferences, path: Path) -> Preferences:
    tables = read_toml(path, FORMAT_VERSION)
    try:
        file = _File.model_validate(tables)
        if file.theme is not None and file.theme not in themes.THEMES:
            hint = suggestion(file.theme, list(themes.THEMES))
            raise InputError(f"there is no theme {file.theme!r}; {hint}")
        return Preferences(
            _coloured(themes.THEMES.get(file.theme or "", usual.theme), file.colours),
            _keymap_of(file.keys),
            file.refresh,
            usual.is_ascii if file.ascii is None else file.ascii,
        )
    except ValidationError as error:
        problem = error.errors()[0]
        name, is_unknown = str(problem["loc"][0]), problem["type"] == "extra_forbidden"
        cause = suggestion(name, list(_File.model_fields)) if is_unknown else problem["msg"]
        raise InputError(f"{path}: {name}: {cause}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _coloured(theme: Theme, colours: dict[str, str]) -> Theme:
    if not colours:
        return theme
    theme = replace(themes.DARK if theme.ansi else theme, name="own")
    for name, text in colours.items():
        if name not in themes.COLOURS:
            raise InputError(f"there is no colour {name!r}; {suggestion(name, themes.COLOURS)}")
        try:
            setattr(theme, name, Color.parse(text).hex6)
        except (ColorParseError, ValueError):
            raise InputError(f"{name} = {text!r} is not a colour, such as '#5fafd7'") from None
    return theme


def _keymap_of(wanted: dict[str, str | list[str]]) -> dict[str, str]:
    names = [each.id for each in keys.bindings_in(*keys.SCREENS, keys.TABLE, keys.PLOT) if each.id]
    keymap = {}
    for name, listed in wanted.items():
        if name not in names:
            raise InputError(
                f"there is no action {name!r}; {suggestion(name, list(dict.fromkeys(names)))}"
            )
        if not listed:
            raise InputError(f"{name} needs a key")
        keymap[name] = ",".join(map(_key_named, [listed] if isinstance(listed, str) else listed))
    for screen in keys.SCREENS:
        for focused in (keys.TABLE, keys.PLOT):
            taken: dict[str, str] = {}
            for binding in keys.bindings_in(screen, keys.reserved_digits(screen), focused):
                name = binding.id or "a panel's number"
                for key in keys.keys_of(binding, keymap):
                    if taken.setdefault(key, name) != name:
                        raise InputError(
                            f"{keys.shown(key)} is the key of both {taken[key]} and {name}"
                        )
    return keymap


def _key_named(text: str) -> str:
    from textual.keys import _character_to_key

    if len(text) == 1:
        return _character_to_key(text)
    name = {"esc": "escape"}.get(text.lower(), text.lower())
    if (
        name in {key.value for key in Keys}
        or _WITH_A_MODIFIER.fullmatch(name)
        or key_to_character(name) in set(string.punctuation)
    ):
        return name
    raise InputError(f"{text!r} is not a key, such as 'd', 'f5' or 'ctrl+d'")
