"""Helpers for server sessions: run files, the faulty server, and launches without a server."""

import json
import sys
from pathlib import Path

from support import CPU

from rocmtune.core.serving import space
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.description import describe
from rocmtune.core.session import store
from rocmtune.core.session.records import Launch, LoadResult, Run, Trial
from rocmtune.core.session.settings import Settings

FAULTY = [sys.executable, "-I", "-S", str(Path(__file__).with_name("faulty_server.py"))]


def faulty_run(*arguments, space="", more="", search="", loads="[2]"):
    path = Path("run.toml")
    path.write_text(
        f"[server]\nframework = 'vllm'\ncommand = {json.dumps([*FAULTY, *arguments])}\n{more}\n"
        f"[load]\ninput_tokens = 21\noutput_tokens = 4\nconcurrency = {loads}\n"
        "requests_per_stream = 2\n"
        "[search]\nstrategy = 'grid'\nbaseline_repeats = 1\nconfirm_pairs = 3\n"
        f"default_space = false\nmargin = 0.9\n{search}\n[space]\n{space}\n"
    )
    return path


def noted(name):
    lines = Path(name).read_text().splitlines() if Path(name).exists() else []
    return [json.loads(line) for line in lines]


def command_of(text, **tables):
    server = {"command": text} | tables.pop("server", {})
    return ServerCommand(describe(None, {"server": server, **tables}).run)


def model_folder(name="model", **fields):
    Path(name).mkdir(exist_ok=True)
    config = {"model_type": "llama", "num_attention_heads": 64, **fields}
    Path(name, "config.json").write_text(json.dumps(config))
    return f"./{name}"


def server_session(folder, tables, environment=CPU, **settings):
    """An open writer on a session whose space is settled, and whose baseline waits."""
    folder.mkdir(parents=True, exist_ok=True)
    target = describe(None, tables).target("test")
    command = ServerCommand(target.server)
    searched, _ = space.resolve(command, space.situation_on(target.server, environment), None)
    target.server = target.server.model_copy(update={"searched": searched})
    run = Run(
        inputs=["run.toml"],
        settings=Settings(**settings),
        created_by="test",
        environment=environment,
    )
    store.create(folder, [run, target])
    writer = store.Writer(folder)
    params = {name: command.baseline_value(name) for name in searched}
    writer.save(
        Trial(target_id=1, provider=target.server.framework, params=params, is_baseline=True)
    )
    return writer


def launch_of(trial_id, by_load, stage="confirm"):
    results = [LoadResult(load, metrics) for load, metrics in by_load.items()]
    return Launch(trial_id=trial_id, stage=stage, state="complete", results=results)
