"""Every panel keeps the contract of `Panel`, and a module outside the package can add one."""

import copy
import importlib
import inspect
import pkgutil
import sys
from pathlib import Path

import pytest
from support.consoles import opened, screen_text, until
from support.estimates import request_of
from support.sessions import add_trial, new_session
from support.simulated_server import simulate
from textual.content import Content

from rocmtune import tui
from rocmtune.core.client.new_session import TuneRequest
from rocmtune.core.planning.plan import plan
from rocmtune.core.reports.comparison import compare
from rocmtune.core.serving import logs
from rocmtune.core.session import store
from rocmtune.core.session.optimization import PHASES, Change, Phase
from rocmtune.core.session.records import Event
from rocmtune.core.tuning.modes import MODES
from rocmtune.tui import keys
from rocmtune.tui.app import SCREEN_OF_MODE, Console, screen_of
from rocmtune.tui.screens import command_output
from rocmtune.tui.screens.base import PanelScreen, panels_in
from rocmtune.tui.screens.command_output import OutputScreen
from rocmtune.tui.screens.comparison import ComparisonScreen
from rocmtune.tui.screens.home import HomeScreen
from rocmtune.tui.screens.kernels import KernelsScreen
from rocmtune.tui.screens.optimize import OptimizeScreen
from rocmtune.tui.screens.plan import PlanScreen
from rocmtune.tui.screens.server import ServerScreen
from rocmtune.tui.widgets.panel import Panel


def kernel_session():
    writer = new_session(Path("kernels"))
    add_trial(writer, 1500, is_baseline=True)
    add_trial(writer, 900, params={"block_m": 16})
    writer.save(Event(level="info", text="started"))
    writer.close()
    return store.load(Path("kernels"))


def server_session(*records):
    writer = simulate(Path("server"), trials=3)
    for record in (*records, Event(level="info", text="started")):
        writer.save(record)
    for launch in writer.session.launches.values():
        path = logs.path_of(writer.session.folder, launch)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("the server is ready\n")
    writer.close()
    return store.load(Path("server"))


def optimize_session():
    change = Change(name="max_seqs=64", source="operator", params={"--max-num-seqs": 64})
    return server_session(*(Phase(name=name) for name in PHASES), change)


SCREENS = {
    KernelsScreen: lambda: screen_of(kernel_session()),
    ServerScreen: lambda: screen_of(server_session()),
    OptimizeScreen: lambda: screen_of(optimize_session()),
    PlanScreen: lambda: PlanScreen(plan(request_of(gpus=2))),
    ComparisonScreen: lambda: ComparisonScreen(compare(*[kernel_session()] * 2)),
    HomeScreen: lambda: HomeScreen(TuneRequest()),
    OutputScreen: lambda: OutputScreen([]),
}

OUTSIDE_MODULE = """
from rocmtune.tui.app import SCREEN_OF_MODE
from rocmtune.tui.screens.kernels import KernelsScreen
from rocmtune.tui.widgets.panel import TextPanel


class ProviderPanel(TextPanel):
    ID = "provider"
    TITLE = "Provider"

    def show(self, state):
        self.set_text([(f"made by {state.trial.provider}", "plain")])


class OwnScreen(KernelsScreen):
    PANELS = {panels}


SCREEN_OF_MODE["kernels"] = f"{__name__}:OwnScreen"
"""


def classes_in_the_package(base):
    for found in pkgutil.walk_packages(tui.__path__, f"{tui.__name__}."):
        for _, each in inspect.getmembers(importlib.import_module(found.name), inspect.isclass):
            if issubclass(each, base):
                yield each


def lines_of(app, panel):
    """Returns what the terminal shows in the panel's place. Its title is on the first line."""
    x, y, width, height = panel.region
    return [line[x : x + width] for line in screen_text(app).splitlines()[y : y + height]]


async def check_the_contract(pilot, screen):
    app, panels = pilot.app, list(screen.panels.values())
    assert [type(each) for each in panels] == [kind for kind, _ in panels_in(screen.PANELS)]
    for number, panel in enumerate(panels, start=1):
        prefix = f"{number} " if len(panels) > 1 else panel.TITLE

        def is_in_view(panel=panel):
            """Its title and some content can be seen."""
            lines = lines_of(app, panel)
            return len(lines) > 1 and "".join(lines[1:]).strip(" │╰─╯")

        # Its digit leads to it, even on a small screen that has no room for it beside the rest.
        await pilot.press(str(number))
        await until(pilot, is_in_view)
        assert app.focused is panel
        assert lines_of(app, panel)[0].lstrip("╭─ ").startswith(prefix), panel

        # It can have the screen to itself.
        if len(panels) > 1:
            if not screen.maximized:
                await pilot.press("f")
            await until(pilot, lambda panel=panel: panel.region.width == app.size.width)
            assert screen.maximized is panel
            await pilot.press("f")
            assert screen.maximized is None

        # Showing the same state again selects nothing else.
        before = copy.copy(screen.state)
        panel.show(screen.state)
        assert screen.state == before, panel

        # Its title is text, whatever that holds.
        panel.set_title("[b]old")
        assert Content.from_markup(panel.border_title).plain.endswith("[b]old")
        panel.set_title(panel.TITLE)


@pytest.mark.parametrize("kind", SCREENS, ids=lambda kind: kind.__name__)
async def test_each_panel_of_a_screen_keeps_the_contract(kind, monkeypatch):
    monkeypatch.setattr(command_output, "_PROGRAM", "print('some output')")
    async with opened(Console()) as pilot:
        await pilot.app.push_screen(screen := SCREENS[kind]())
        assert type(screen) is kind
        await check_the_contract(pilot, screen)


def test_the_contract_covers_every_screen_panel_and_mode():
    assert {each for each in classes_in_the_package(PanelScreen) if each.PANELS} == set(SCREENS)
    listed = {panel for screen in SCREENS for panel, _ in panels_in(screen.PANELS)}
    assert {each for each in classes_in_the_package(Panel) if each.show is not Panel.show} == listed
    assert set(SCREEN_OF_MODE) == {mode.name for mode in MODES}


@pytest.mark.parametrize("kind", SCREENS, ids=lambda kind: kind.__name__)
def test_console_toml_is_checked_against_the_keys_that_a_screen_has(kind):
    def digits(*tables):
        return {(each.key, each.id) for each in keys.bindings_in(*tables) if each.key.isdigit()}

    assert kind.KEYS in keys.SCREENS
    assert digits(kind.BINDINGS) <= digits(kind.KEYS, keys.reserved_digits(kind.KEYS))


@pytest.fixture
def outside_module(tmp_path, monkeypatch):
    """Imports a module that gives the kernels' screen this list of panels."""
    monkeypatch.setitem(SCREEN_OF_MODE, "kernels", SCREEN_OF_MODE["kernels"])
    monkeypatch.syspath_prepend(tmp_path)

    def load(panels):
        (tmp_path / "own_panel.py").write_text(OUTSIDE_MODULE.replace("{panels}", panels))
        importlib.invalidate_caches()
        importlib.import_module("own_panel")

    yield load
    sys.modules.pop("own_panel", None)


async def test_one_module_outside_the_package_adds_a_panel(outside_module):
    outside_module("(*KernelsScreen.PANELS, ProviderPanel)")
    async with opened(Console(kernel_session())) as pilot:
        await until(pilot, "8 Provider")
        await until(pilot, "made by cpu")
        await pilot.press("j")
        await until(pilot, "made by vendor")
        await check_the_contract(pilot, pilot.app.screen)


async def test_later_panels_are_renumbered_in_their_titles_keys_and_help(outside_module):
    outside_module("(*KernelsScreen.PANELS[:2], ProviderPanel, *KernelsScreen.PANELS[2:])")
    async with opened(Console(kernel_session()), size=(80, 50)) as pilot:
        for text in ("4 Provider", "5 Details", "7 roof"):
            await until(pilot, text)
        await pilot.press("7")
        await until(pilot, "7 Roofline")
        await pilot.press("question_mark")
        await until(pilot, "in panels 2 and 7")
