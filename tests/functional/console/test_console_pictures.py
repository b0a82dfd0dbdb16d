"""What the session screens show at each size. ROCMTUNE_NEW_SNAPSHOTS=1 rewrites the snapshots."""

import os
from pathlib import Path

import pytest
from support.consoles import opened, screen_text, until
from support.sessions import add_trial, new_session
from support.simulated_server import simulate

from rocmtune import sample_sessions
from rocmtune.core.session import store
from rocmtune.core.session.optimization import PHASES, Change, Phase
from rocmtune.tui.app import Console
from rocmtune.tui.text import interval_picture
from rocmtune.tui.widgets.canvas import Canvas
from rocmtune.tui.widgets.table import Column, widths_of
from rocmtune.tui.widgets.ticks import log_ticks, power_text

SNAPSHOTS = Path(__file__).with_name("snapshots")


def sample(name):
    (folder,) = (each for each in sample_sessions.recorded_sessions() if each.name == name)
    return Console(store.load(sample_sessions.working_copy(folder)))


@pytest.mark.parametrize("size", [(80, 24), (120, 40), (200, 50)], ids=lambda size: str(size[0]))
@pytest.mark.parametrize(
    "name", ["transformer-nvidia-h200", "smollm2-135m-llama-cpp-cpu", "qwen3-moe-vllm-nvidia-h200"]
)
async def test_a_samples_headline_and_tables_match_their_snapshot(name, size):
    app, path = sample(name), SNAPSHOTS / f"{name}-{size[0]}x{size[1]}.txt"

    def shown():
        lines = screen_text(app).splitlines()[: app.screen.panels["details"].region.y]
        return "".join(f"{line.rstrip()}\n" for line in lines)

    async with opened(app, size=size) as pilot:
        if os.environ.get("ROCMTUNE_NEW_SNAPSHOTS"):
            await pilot.pause(3)
            path.write_text(shown())
        await until(pilot, lambda: shown() == path.read_text())


async def test_a_gpu_server_shows_one_set_of_figures_its_load_and_that_its_weights_are_random():
    app = sample("qwen3-moe-vllm-nvidia-h200")
    async with opened(app, size=(200, 50)) as pilot:
        await until(pilot, "trial 2, 16 streams: tok/s/GPU 2347,")
        await until(pilot, "Application startup")
        shown = screen_text(app)
    assert "3000 shared + up to 1500 tokens in" in shown and "Weights  random" in shown
    assert "200 OK" not in shown


async def test_a_plot_that_is_mounted_without_its_parts_as_the_console_closes_does_no_harm(
    monkeypatch,
):
    monkeypatch.setattr(Canvas, "compose", lambda self: [])
    monkeypatch.setattr(Canvas, "_render_plot", lambda self: None)
    app = sample("qwen3-moe-vllm-nvidia-h200")
    async with opened(app) as pilot:
        await until(pilot, lambda: any(each.is_mounted for each in app.screen.query(Canvas)))
    assert not app.return_code


async def test_a_profile_opens_on_a_row_with_candidates_and_leads_with_its_saving():
    app = sample("qwen3-moe-vllm-profile-nvidia-h200")
    async with opened(app, size=(200, 50)) as pilot:
        for text in ("saves ~0.9% of a step", "Candidates of attention", " o_proj  "):
            await until(pilot, text)


async def test_a_queue_that_opens_on_its_second_row_still_shows_the_first():
    app = sample("qwen3-moe-vllm-profile-nvidia-h200")
    async with opened(app, size=(120, 40)) as pilot:
        for text in ("Candidates of attention", "tuned already"):
            await until(pilot, text)


async def test_the_roofline_has_titled_axes_and_names_its_points():
    app = sample("transformer-nvidia-h200")
    async with opened(app) as pilot:
        await pilot.press("6")
        for text in (" TFLOP/s ", "FLOPs per byte", " silu ", "x not tunable", " 100 "):
            await until(pilot, text)


async def test_the_export_form_asks_before_it_takes_the_name_of_a_users_script():
    Path("serve.sh").write_text("mine")
    async with opened(sample("qwen3-moe-vllm-nvidia-h200"), size=(120, 40)) as pilot:
        await until(pilot, "FINISHED")
        await pilot.press("e")
        await until(pilot, "serve.sh, or that of the format")
        await pilot.press("enter")
        await until(pilot, "serve.sh exists")
        assert Path("serve.sh").read_text() == "mine"
        await pilot.press("enter")
        await until(pilot, lambda: Path("serve.sh.1.bak").exists())


def test_a_script_or_an_unquoted_command_gets_the_way_to_give_it(cli):
    Path("serve.sh").write_text("vllm serve org/model")
    for command in ("tune", "optimize"):
        assert "init --from-file serve.sh" in cli(command, "serve.sh", code=2).stderr
    assert (
        "in quotes" in cli("init", "--from-command", "vllm", "serve", "m", "-tp", 8, code=2).stderr
    )
    assert "in quotes" not in cli("init", "--from-command", "vllm serve m", "-tp", code=2).stderr


def test_a_rival_that_lost_reads_as_a_baseline_that_was_kept(cli, faults):
    faults("ms-20", baseline="ms-1")
    cli.tune(cli.shapes())
    status = cli("status", cli.session).stdout
    assert "baseline kept (best rival 0." in status
    assert "no gain is confirmed: 1 keeps the baseline" in status
    pinning = cli("pin", cli.session, 2)
    assert "will be exported although it is slower" in pinning.stdout + pinning.stderr
    assert "on average: 1 pinned and no faster" in cli("status", cli.session).stdout


async def test_a_gain_that_is_not_confirmed_gets_no_badge(cli):
    writer = new_session(cli.session)
    add_trial(writer, 20, is_baseline=True)
    add_trial(writer, 10, params={"block_m": 16})
    writer.close()
    app = Console(cli.load())
    async with opened(app) as pilot:
        await until(pilot, "~2.00x")
        assert "faster" not in screen_text(app).splitlines()[0]


async def test_a_servers_best_result_is_plotted_over_time():
    simulate(Path("session"), trials=6).close()
    app = Console(store.load(Path("session")))
    async with opened(app) as pilot:
        winner = app.screen.trial.id
        await pilot.press("7")
        for text in ("minutes of launches", "gain over the baseline", f" trial {winner} "):
            await until(pilot, lambda text=text: text in screen_text(app).partition("╭")[2])


async def test_optimize_draws_its_phases_in_turn_and_its_changes_as_a_diff():
    writer = simulate(Path("session"), trials=1)
    for name in PHASES[:2]:
        writer.save(Phase(name=name, state="done", spent_s=60))
    writer.save(Phase(name="verify", state="running", spent_s=60, budget_s=120))
    for flag, state in (("--tensor-parallel-size", "proposed"), ("--block-size", "dropped")):
        writer.save(Change(name="a change", source="settings", params={flag: 4}, state=state))
    writer.close()
    app = Console(store.load(Path("session")))
    async with opened(app, size=(82, 24)) as pilot:
        await until(pilot, "■■■■····")
        rows = [line for line in screen_text(app).splitlines() if "1m00s" in line and "■" in line]
        first, *later = (row.index("■") for row in rows[-3:])
        assert later == [first + 4, first + 8]
        await pilot.press("6")
        await until(pilot, "+ --tensor-parallel-size 4")
        assert "not yet verified" in screen_text(app) and "--block-size" not in screen_text(app)


@pytest.mark.parametrize(
    ("ratios", "picture"),
    [
        ((1.4, 2, 2.8), "    │─●─ "),
        ((0.7, 1.4, 2), "   ─┼●─  "),
        ((0.1, 0.1, 0.1), "<   │    "),
    ],
)
def test_a_gain_is_drawn_on_its_side_of_the_baseline(ratios, picture):
    assert interval_picture(*ratios, reach=4, width=9) == picture


def test_a_narrow_table_hides_what_it_can_best_spare():
    columns = [Column("a", 5), Column("b", 5, spare=2), Column("c", 5, spare=1), Column("d")]
    assert widths_of(columns, 40, gap=2) == {0: 5, 1: 5, 2: 5, 3: 19}
    assert widths_of(columns, 30, gap=2) == {0: 5, 2: 5, 3: 16}
    assert widths_of(columns, 15, gap=2) == {0: 5, 3: 8}


@pytest.mark.parametrize(
    ("most", "labels"), [(7, "1 2 5 10 20 50 100"), (5, "1 3 10 30 100"), (3, "1 10 100")]
)
def test_a_log_axis_has_as_many_round_ticks_as_fit(most, labels):
    assert " ".join(map(power_text, log_ticks(0, 2, most))) == labels
