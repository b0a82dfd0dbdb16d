"""The first screen and the guided start, by pressing keys."""

import json
import os
import re
import sqlite3
from pathlib import Path

import pytest
from support.commands import our_processes
from support.consoles import SETTINGS, opened, screen_text, type_without_waiting, until
from support.made_up_node import FAKE_AMDSMI
from support.servers import FAULTY, noted
from support.sessions import add_trial, new_session
from textual import events

from rocmtune.core.client.delivery import READ_ONLY_VARIABLE
from rocmtune.core.client.new_session import TuneRequest
from rocmtune.core.engine import steering
from rocmtune.core.engine.preview import preview
from rocmtune.core.hardware import host
from rocmtune.core.session import places, store
from rocmtune.core.tuning.modes import view_of
from rocmtune.sample_sessions import recorded_sessions
from rocmtune.tui.app import Console
from rocmtune.tui.screens.server import ServerScreen
from rocmtune.tui.widgets.path_input import completions_of

ROOMY = (160, 50)
ON_THE_CPU = TuneRequest(overrides={"device": "cpu"})
SERVER = f"{' '.join(FAULTY)} --port {{port}}"
SMALL_MODEL = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "vocab_size": 64,
}

# The worker takes this in place of the module that asks torch.
EIGHT_GPUS = """
import sys, types
def inspect(option):
    from rocmtune.core.session.records import Device, Environment
    first, *rest = (Device(n, None, f"0000:c{n}:00") for n in range(8))
    return Environment(kind="rocm", name="Made-up GPU", arch="gfx942", compute_units=304,
        memory_bytes=192 << 30, cache_bytes=1, devices=(first,), other_devices=tuple(rest),
        toolchain={"hip": "7.0.51831"}), []
name = "rocmtune.core.hardware.identity"
sys.modules[name] = types.ModuleType(name)
sys.modules[name].inspect = inspect
"""
EIGHT_HANDLES = "def amdsmi_get_processor_handles(): return [f'c{n}' for n in range(8)]"
NO_ACCESS = """
def inspect(option):
    from rocmtune.core.errors import InputError
    raise InputError("torch cannot open it")
sys.modules[name].inspect = inspect
"""


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(host, "gpu_count", lambda: 0)
    monkeypatch.setattr(host, "amd_gpu_folders", list)


@pytest.fixture
def node(tmp_path, monkeypatch):
    """Gives the workers a made-up node, and the console an installed vLLM."""

    def install(identity):
        (site := tmp_path / "site").mkdir()
        (site / "sitecustomize.py").write_text(identity)
        (site / "amdsmi.py").write_text(FAKE_AMDSMI + EIGHT_HANDLES)
        (site / "vllm.py").write_text("raise SystemExit('the stack must not be imported')")
        (site / "vllm-0.11.2.dist-info").mkdir()
        (site / "vllm-0.11.2.dist-info/METADATA").write_text("Name: vllm\nVersion: 0.11.2+rocm700")
        monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
        monkeypatch.syspath_prepend(site)
        monkeypatch.setattr(host, "gpu_count", lambda: 8)

    return install


async def paste(pilot, text):
    pilot.app.post_message(events.Paste(text))
    await until(pilot, lambda: pilot.app.focused.value)


async def enter(pilot, expected):
    """Presses enter, and waits until the form is ready for the next key."""
    await pilot.press("enter")
    await until(pilot, expected)
    await until(pilot, "esc back")


async def set_option(pilot, name, text):
    order = [each.id for each in pilot.app.screen.focus_chain]
    tabs = (order.index(name) - order.index(pilot.app.focused.id)) % len(order)
    type_without_waiting(pilot.app, *["tab"] * tabs, *text)
    await until(
        pilot, lambda: pilot.app.focused.id == name and pilot.app.focused.value.endswith(text)
    )


async def test_eight_gpus_and_the_stack_fit_the_smallest_screen(node):
    node(EIGHT_GPUS)
    async with opened(Console()) as pilot:
        await until(pilot, "GPU 7")
        shown = screen_text(pilot.app)
        assert len(re.findall(r"GPU \d \S+ +97%", shown)) == 8
        assert all(text in shown for text in ("8 x Made-up GPU", "vllm 0.11.2 ", "ROCm 7.0"))
        await pilot.press("2", "f")
        await until(pilot, "301 W")
        await pilot.press("n")
        await until(pilot, lambda: not our_processes())


async def test_a_gpu_that_cannot_be_used_is_shown_with_the_cause(node):
    node(EIGHT_GPUS + NO_ACCESS)
    async with opened(Console()) as pilot:
        await until(pilot, "No GPU can be used")
        await until(pilot, "torch cannot open it")


async def test_sessions_are_listed_with_their_dates_and_results(cli, monkeypatch):
    for name in ("[red]earlier", "damaged"):
        writer = new_session(cli.folder / name)
        add_trial(writer, 5, is_baseline=True)
        writer.close()
        places.remember(cli.folder / name)
    with sqlite3.connect(cli.folder / "damaged/session.db") as connection:
        connection.execute("UPDATE trial SET results = '{'")
    outcomes = [view_of(store.load(each)).outcome() for each in recorded_sessions()]
    # However large a session is, the console's own process reads only its first record.
    monkeypatch.setattr(store, "refresh", None)
    async with opened(Console(), size=ROOMY) as pilot:
        await until(pilot, "No GPU, so tuning runs on the CPU")
        await until(pilot, lambda: "reading" not in screen_text(pilot.app))
        assert re.search(r"\[red\]earlier +today \d\d:\d\d +stopped", screen_text(pilot.app))
        assert re.search(r"damaged .* error ", screen_text(pilot.app))
        await pilot.press("3", "G")
        await until(pilot, outcomes[-1][:60])
        await until(pilot, "2048x28672x4096")
        await pilot.press("slash", *"earl", "enter")
        await until(pilot, lambda: "damaged" not in screen_text(pilot.app))
        await until(pilot, lambda: not our_processes())


async def test_a_sample_is_listed_once_after_it_was_opened():
    sample = recorded_sessions()[-1]
    async with opened(Console(), size=ROOMY) as pilot:
        await pilot.press("3", "G", "enter", "r")
        await until(pilot, "Candidates")
        places.remember(pilot.app.screen.session.folder)
        await pilot.press("H")
        await until(pilot, "This machine")
        assert screen_text(pilot.app).count(sample.name) == 1


async def test_a_sample_is_offered_as_a_recording():
    async with opened(Console()) as pilot:
        await pilot.press("G", *"kkkk")
        await until(pilot, "Pick one of the samples")
        await pilot.press("enter", "enter")
        await until(pilot, "Play it from its start")
        await pilot.press("enter")
        await until(pilot, "RECORDING")
        await pilot.press("q")
        await until(pilot, "This machine")
    assert not places.samples_folder().exists()


async def test_a_file_is_picked_previewed_and_tuned(cli, faults):
    faults("right")
    (cli.folder / "my lists").mkdir()
    cli.shapes(name="my lists/shapes-a.csv")
    cli.shapes("4,32,64", "8,32,64", name="my lists/shapes-b.csv")
    async with opened(Console(defaults=TuneRequest(overrides=SETTINGS))) as pilot:
        await pilot.press("n")
        await paste(pilot, "absent.csv")
        await enter(pilot, "absent.csv: cannot read it")
        await pilot.press("ctrl+u", *"my", "tab", "tab")
        await until(pilot, "my lists/shapes-")
        await pilot.press("down")
        await enter(pilot, "Tune 1 kernel")
        await until(pilot, "gemm 4x32x64")
        assert not places.data_folder().exists()
        await pilot.press("enter")
        await until(pilot, "FINISHED")
        [folder] = places.recent_sessions()
        assert len(store.load(folder).verdicts) == 1

        await pilot.press("H")
        await until(pilot, folder.name)
        await pilot.press("n", *"my", "tab", "down", "down")
        await enter(pilot, "Tune 2 kernels")
        await until(pilot, f"at the pace of {folder.name}")
        await set_option(pilot, "time", "90s")
        await until(pilot, "enter preview again")
        await until(pilot, "The session is planned to end in this time")
        await enter(pilot, "At most 1m30s")
        await pilot.press("escape")
    assert places.recent_sessions() == [folder]


async def test_a_pasted_script_is_previewed_with_its_warnings_and_then_started():
    Path("run.toml").write_text("# an earlier one\n")
    app = Console(defaults=ON_THE_CPU)
    async with opened(app, size=ROOMY, notifications=True) as pilot:
        await pilot.press("s")
        await paste(pilot, "ls | x")
        await enter(pilot, "there is no command that starts")
        await pilot.press("ctrl+u")
        words = " ".join(FAULTY)
        await paste(
            pilot,
            f"# Mine\rexport A=1 HF_TOKEN=sesame\r{words} \\\r\t--port {{port}} | tee log &\r",
        )
        await enter(pilot, "other commands are left out: `tee`")
        await set_option(pilot, "osl", "2")
        await enter(pilot, "enter start")
        assert re.search(r"Time +About \d+\w+, at a guess", screen_text(app))
        assert "sesame" not in screen_text(app).partition("What will happen")[2]
        assert not noted("launches") and not Path("run-1.toml").exists()
        await pilot.press("enter")
        await until(pilot, lambda: noted("launches") and isinstance(app.screen, ServerScreen))
        assert not app._notifications
        steering.stop(folder := app.screen.session.folder)
    written = Path("run-1.toml").read_text()
    assert "output_tokens = 2" in written and "sesame" not in written
    assert Path("run.toml").read_text() == "# an earlier one\n"
    assert noted("launches")[0]["env"]["A"] == "1" and not Path("log").exists()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_TOKEN", "sesame")
        assert preview(TuneRequest(["run-1.toml"], overrides={"device": "cpu"})).folder == folder


async def test_one_of_several_servers_is_picked_and_its_goal_changed():
    Path("servers").write_text(
        "llama-server -m a.gguf --first &\nllama-server -m b.gguf --second\n"
    )
    async with opened(Console(defaults=ON_THE_CPU), size=ROOMY) as pilot:
        await pilot.press("o", *"ser", "tab")
        await enter(pilot, "it starts 2 servers")
        await set_option(pilot, "pick", "2")
        await set_option(pilot, "time", "1m")
        await enter(pilot, "Optimize llama.cpp")
        shown = screen_text(pilot.app)
        assert "--second" in shown and "--first" not in shown
        assert "1m00s may be too short to prove a gain" in shown
        await set_option(pilot, "goal", "")
        await pilot.press("enter", "down")
        await enter(pilot, "name what to verify")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("demo", "Tune 8 kernels"),
        ("gemm:M=8,N=64,K=64 shapes.csv", "Tune 2 kernels"),
        ("demo shapes.csv", "Tune 9 kernels"),
        ("run.toml", "as in the file"),
        ("earlier", "Carry on a session that is stopped"),
        ("llama-server -m $UNSET_MODEL", "$UNSET_MODEL"),
        ("it's", "It cannot start yet"),
    ],
)
async def test_any_key_takes_any_kind_of_input(cli, text, expected):
    cli.shapes()
    new_session(Path("earlier")).close()
    Path("run.toml").write_text(f'[server]\ncommand = "{SERVER}"\n')
    async with opened(Console(defaults=ON_THE_CPU)) as pilot:
        await pilot.press("s")
        await paste(pilot, text)
        await enter(pilot, "tab options")
        assert expected in screen_text(pilot.app).split("\n", 3)[3]


async def test_a_models_timings_can_be_collected_instead():
    Path("config.json").write_text(json.dumps(SMALL_MODEL))
    async with opened(Console(defaults=ON_THE_CPU), size=ROOMY) as pilot:
        await pilot.press("n", "c", "tab")
        await enter(pilot, "enter start")
        await set_option(pilot, "tokens", "7")
        await enter(pilot, "Tune 4 kernels")
        await set_option(pilot, "goal", "")
        await pilot.press("enter", "down")
        await enter(pilot, "up to 1 for each kernel")
        assert re.search(r"Time \d+ kernels", screen_text(pilot.app))
        assert "gemm 7x" in screen_text(pilot.app)


@pytest.mark.parametrize(
    ("typed", "completed"),
    [
        ("a b/", ["a b/[x].csv"]),
        ("first.csv a", ["first.csv 'a b/'"]),
        ("first.csv ~/f", ["first.csv ~/first.csv"]),
        (".h", [".hidden"]),
        ("", ["a b/", "first.csv", "loop"]),
        ("vllm serve ", []),
        ("loop/", []),
        ("\0/", []),
    ],
)
def test_paths_are_completed_as_a_shell_would(typed, completed, tmp_path, monkeypatch):
    (folder := tmp_path / "files" / "a b").mkdir(parents=True)
    monkeypatch.chdir(folder.parent)
    monkeypatch.setenv("HOME", str(folder.parent))
    for name in ("a b/[x].csv", "first.csv", ".hidden"):
        Path(name).touch()
    Path("loop").symlink_to("loop")
    found = completions_of(typed)
    assert [found.text_with(name) for name in found.names] == completed


async def test_a_read_only_console_previews_and_writes_nothing(monkeypatch):
    monkeypatch.setenv(READ_ONLY_VARIABLE, "1")
    async with opened(Console(defaults=ON_THE_CPU)) as pilot:
        await pilot.press("s")
        await paste(pilot, SERVER)
        await enter(pilot, "enter start")
        await enter(pilot, "It cannot start yet")
    assert not Path("run.toml").exists() and not places.recent_sessions()
