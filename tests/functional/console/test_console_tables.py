"""Filters, order, marks, the palette, comparisons and the other screens, by pressing keys."""

from pathlib import Path

import pytest
from support.commands import rows_of
from support.consoles import opened, screen_text, type_without_waiting, until
from support.sessions import add_trial, new_session
from textual import events

from rocmtune.core.client.delivery import READ_ONLY_VARIABLE
from rocmtune.core.session import store
from rocmtune.tui import type_ahead
from rocmtune.tui.app import Console
from rocmtune.tui.widgets.table_panel import Arrangement


def with_trials(folder, baseline_us=1500):
    writer = new_session(folder)
    add_trial(writer, baseline_us, is_baseline=True)
    for block_m, time_us in ((128, 900), (16, 950), (64, 1200), (32, 2000)):
        add_trial(writer, time_us, params={"block_m": block_m})
    writer.close()
    return store.load(folder)


def pruned_in(folder):
    session = store.load(folder)
    return [each.params["block_m"] for each in session.trials.values() if session.is_pruned(each)]


@pytest.mark.parametrize(
    "in_order",
    [
        ["950 us", "1.2 ms", "3 s", "N/A"],
        ["9x64 bf16", "10x64 bf16", "10x128 bf16", ""],
        ["0.90x", "~1.05x", "12.00x"],
        ["45s", "2m05s", "1h02m"],
    ],
)
def test_cells_sort_by_what_they_mean(in_order):
    ids = list(reversed(range(len(in_order))))
    assert Arrangement(column=0).of(ids, lambda row: [in_order[row]], lambda _: {}) == ids[::-1]


async def test_filtered_rows_are_marked_pruned_and_restored_together(cli):
    app = Console(with_trials(cli.session))
    async with opened(app) as pilot:
        await pilot.press("/", *"block_m>=64", "enter", "A")
        await until(pilot, "2 of 5, 2 marked")
        await pilot.press("w")
        assert [row["trial"] for row in rows_of(Path("candidates-1.csv").read_text())] == ["2", "4"]
        await pilot.press("x")
        await until(pilot, lambda: pruned_in(cli.session) == [128, 64])
        await pilot.press("z")
        await until(pilot, lambda: not pruned_in(cli.session))
        await pilot.press("escape")
        await until(pilot, "baseline (")


async def test_the_selection_stays_on_its_trial_when_the_order_changes(cli):
    app = Console(with_trials(cli.session))
    async with opened(app) as pilot:
        await pilot.press("j", ">", "I")
        assert list(app.screen.focused.ids) == [5, 4, 3, 2, 1]
        assert app.screen.trial.params == {"block_m": 16}


async def test_a_move_of_the_cursor_does_not_walk_all_the_trials(cli):
    walks = []

    class WatchedTrials(dict):
        def values(self):
            walks.append("values")
            return super().values()

    session = with_trials(cli.session)
    session.trials = WatchedTrials(session.trials)
    app = Console(session)
    async with opened(app) as pilot:
        await until(pilot, "STOPPED")
        walks.clear()
        await pilot.press("j", "j", "k", "2", "3")
        assert app.screen.trial.params == {"block_m": 16}
    assert not walks


async def test_the_palette_runs_an_action_and_changes_the_theme(cli):
    app = Console(with_trials(cli.session))
    async with opened(app) as pilot:
        for typed, shown, has_happened in (
            ("prune or", "Prune or restore", lambda: pruned_in(cli.session) == [128]),
            ("blind", "Theme: colour-blind", lambda: "blind" in app.theme),
        ):
            await pilot.press(":", *typed)
            await until(pilot, lambda s=shown: s in screen_text(app).split("Show these keys")[0])
            await pilot.press("enter")
            await until(pilot, has_happened)


async def test_a_read_only_console_changes_nothing(cli, monkeypatch):
    session = with_trials(cli.session)
    before = (cli.session / "session.db").read_bytes()
    monkeypatch.setenv(READ_ONLY_VARIABLE, "1")
    app = Console(session)
    async with opened(app, notifications=True) as pilot:
        await until(pilot, "READ-ONLY")
        await pilot.press("x", "b", "p", "t")
        await until(pilot, "read-only")
    assert (cli.session / "session.db").read_bytes() == before
    assert cli.load().engine_pid is None


async def test_a_target_and_trials_are_added_to_a_running_session(cli, faults):
    faults("hang")
    cli.tune_in_background(cli.shapes(), "--trials", "4")
    engine_pid = cli.load().engine_pid
    app = Console(cli.load())
    async with opened(app) as pilot:
        await pilot.press("t", "tab", "3", "tab", *"gemm:M=7,N=8,K=8", "enter")
        await until(pilot, "7x8x8")
    assert (cli.load().settings.trial_limit, cli.load().engine_pid) == (7, engine_pid)


async def test_two_sessions_are_compared_and_exported(cli):
    with_trials(Path("old"), baseline_us=3000)
    app = Console(with_trials(cli.session))
    async with opened(app) as pilot:
        await pilot.press("C", *"old", "enter")
        await until(pilot, "~2.000x as it runs today")
        await pilot.press("e", "enter")
        await until(pilot, Path("comparison.csv").exists)
    assert rows_of(Path("comparison.csv").read_text())[0]["baseline_gain"] == "2.0"


async def test_any_command_runs_from_the_first_screen():
    app = Console()
    async with opened(app) as pilot:
        await pilot.press("!", *"shapes demo", "enter")
        await until(pilot, "FINISHED")
        await pilot.press("e", "enter")
        await until(pilot, Path("output.txt").exists)
    assert len(rows_of(Path("output.txt").read_text())) == 8


async def test_a_store_that_fails_while_it_is_read_ends_the_console_with_the_cause(cli):
    app = Console(cli.session)
    async with opened(app) as pilot:
        await until(pilot, lambda: app.failure)
    assert str(cli.session) in str(app.failure)


async def test_a_burst_of_keys_from_any_panel_reaches_the_filter_in_order(cli):
    app = Console(with_trials(cli.session))
    async with opened(app, notifications=True) as pilot:
        await until(pilot, "baseline (")
        type_without_waiting(app, "enter", "slash", *"abc", *["backspace"] * 3, *"bm=1")
        await until(pilot, "/bm=1: 0 of 5")
        await pilot.press("enter")
        await until(pilot, "block_m")
    assert not any(trial.pinned for trial in cli.load().trials.values())


async def test_a_key_in_a_burst_acts_on_what_the_keys_before_it_selected(cli):
    writer = new_session(cli.session, shapes=((4, 32, 64), (8, 32, 64)))
    for target_id in (1, 2):
        add_trial(writer, 1500, target_id=target_id, is_baseline=True)
        for block_m, time_us in ((16, 900), (32, 1000)):
            add_trial(writer, time_us, target_id=target_id, params={"block_m": block_m * target_id})
    writer.close()
    app = Console(cli.load())
    async with opened(app) as pilot:
        await until(pilot, "baseline (")
        type_without_waiting(app, *"2j3jx")
        await until(pilot, lambda: pruned_in(cli.session))
    assert pruned_in(cli.session) == [64]


async def test_a_burst_of_keys_goes_into_a_form_and_out_of_it_again(cli, monkeypatch):
    monkeypatch.setattr(type_ahead, "LONGEST_HOLD_S", 60)
    app = Console(with_trials(cli.session))
    async with opened(app) as pilot:
        await until(pilot, "baseline (")
        type_without_waiting(app, *"jb", "r", *"block_m=32", "tab", "shift+tab", "enter")
        type_without_waiting(app, "e")
        app.post_message(events.Paste("from a burst"))
        type_without_waiting(app, *".csv", "enter")
        await until(pilot, Path("from a burst.csv").exists)
    assert pruned_in(cli.session) == [32]
