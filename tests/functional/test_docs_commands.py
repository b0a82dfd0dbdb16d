"""Runs each page's commands in order, with small stand-ins for the reader's files and stack."""

import http.server
import json
import os
import re
import shlex
import shutil
import sys
import threading
from pathlib import Path

import pytest
from support import installed_aiter
from support.commands import QUICK, ROCMTUNE, end_our_processes, wait_for
from support.consoles import PROGRAM, OnATerminal
from support.estimates import TINY
from support.paths import INPUTS, PAGES, ROOT
from support.servers import FAULTY, export_of_a_table
from support.sessions import amd_environment, new_session

from rocmtune.cli.console import console
from rocmtune.cli.main import rocmtune

ONLY_PARSED = {
    "--ray": "a cluster; see test_ray.py",
    "llama-server": "minutes of a real server; see test_real_server.py",
    "--selftest": "test_families.py runs it",
    "rocmtune probe": "test_traces.py runs it",
    "runs/compiled": "Inductor makes no Triton kernels without a GPU",
}
STAND_INS = {
    r"(vllm serve) \S+ -tp 8": r"\1 ./model",
    r"org/model|meta-llama/\S+|HuggingFaceTB/\S+|/models/llama|path/to/model": "model",
    r"path/to/config\.json": "model/config.json",
    r"path/to/": "",
    r"--tp (4,)?8": "--tp 1",
    r"N=(8192|768)|K=2048|M=16,2048": lambda size: size[0][:2] + "64",
    r"E=128": "E=8",
    r"(trace\.json|landscape\.csv)\.gz": r"\1",
    r"models/": ".",
    r"runs/(before|after)": "runs/demo",
    r"-- python ": f"-- {sys.executable} ",
    r"(examples|sample_sessions)/": rf"{ROOT}/\1/",
    r"untuned/\*": "untuned/bf16_untuned_gemm",
    r"core/estimate/": "",
    r"measured\.csv h100_reference\.csv": "results.csv",
    r"attention=ROCM_AITER_FA": "--token-ms=3",
    r"--run-file": "--system mi300x --run-file",
    r"--session runs/(model|first)": r"\g<0> --stack atom",
}
TAKEN_FOR_GRANTED = {
    "commands": lambda: new_session(
        Path("runs/llama"), [(512, 512, 512)], amd_environment()
    ).close(),
    "optimize": export_of_a_table,
}
KERNELS_IN_A_HURRY = [*QUICK, "--trials", 2, "--set", "confirm_rounds=1", "--tokens", 4]
LOAD_IN_A_HURRY = ["--isl", 8, "--osl", 2, "--concurrency", 1]
SERVERS_IN_A_HURRY = [
    *("--device", "cpu", *LOAD_IN_A_HURRY, "--set", "trials=2", "--set", "baseline_repeats=1"),
    *("--set", "confirm_pairs=3", "--set", "confirm_rounds=1", "--set", "profile_s=0.1"),
]


def commands_in(page):
    for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL):
        for line in re.split(r"\n| && ", block.replace("\\\n", " ")):
            if line.startswith("rocmtune"):
                yield re.sub(r" +(#|>) .*", "", line)


def words_of(command):
    return shlex.split(re.sub(r" \[(--[^]]*)\]", r" \1", command))


def in_a_hurry(program, words):
    if "run.toml" in words and words[0] != "plan":
        return SERVERS_IN_A_HURRY
    if words[:1] == ["tune"] or (program == "rocmtune-tui" and words):
        return KERNELS_IN_A_HURRY
    if words[:1] == ["collect"]:
        return ["--tokens", 4, "--contexts", 32, "--set", "warmup_ms=0"]
    return []


@pytest.fixture
def hook(monkeypatch):
    class Hook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        monkeypatch.setenv("ROCMTUNE_NOTIFY", f"json://127.0.0.1:{server.server_port}/")
        yield
        server.shutdown()


@pytest.fixture
def readers_machine(hook, monkeypatch, tmp_path):
    shutil.copytree(INPUTS, ".", dirs_exist_ok=True)
    Path("run.toml").unlink()
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps(TINY))
    installed_aiter.install("stand_in", tmp_path / "site", monkeypatch)
    Path("bin").mkdir()
    Path("bin/vllm").write_text(
        f'#!/bin/sh\nshift\ncase $1 in -*) ;; *) shift ;; esac\nexec {shlex.join(FAULTY)} "$@"\n'
    )
    Path("bin/vllm").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    Path("server.log").write_text(
        "[aiter] shape is M:4, N:32, K:64 dtype='torch.bfloat16' otype='torch.bfloat16' "
        "bias=False, scaleAB=False, bpreshuffle=False, not found tuned config in "
        "bf16_tuned_gemm.csv, will use default config!\n"
    )
    Path("results.csv").write_text(
        "model_config,gpu,framework,tp,isl,osl,concurrency,output_tok_s,tpot_mean_ms,ttft_mean_ms\n"
        + "".join(
            f"{model},{gpu},vllm,1,64,16,2,900,2,9\n"
            for model in ("model", ".")
            for gpu in ("mi300x", "mi355x")
        )
    )


def show_in_the_console(program, words):
    terminal = OnATerminal(*words, program=ROCMTUNE if program == "rocmtune" else PROGRAM)
    try:
        awaited = b"FINISHED" if "--session" in words else b"leave"
        wait_for(lambda: awaited in terminal.shown or terminal.process.poll() is not None)
        assert awaited in terminal.shown, terminal.shown[-2000:]
    finally:
        terminal.close()
    end_our_processes()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_parse(page):
    for command in commands_in(page):
        program, *words = words_of(command)
        parser = rocmtune if program == "rocmtune" else console
        if parser is rocmtune and not words[0].startswith("-"):
            parser = rocmtune.commands[words.pop(0)]
        context = parser.context_class(parser, **parser.context_settings)
        parser.make_parser(context).parse_args(words)


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, id=page.name) for page in PAGES if any(commands_in(page))],
)
def test_the_commands_run(page, cli, readers_machine):
    if make := TAKEN_FOR_GRANTED.get(page.stem):
        make()
    for command in commands_in(page):
        if any(text in command for text in ONLY_PARSED):
            continue
        for placeholder, stand_in in STAND_INS.items():
            command = re.sub(placeholder, stand_in, command)
        program, *words = words_of(command)
        words += in_a_hurry(program, words)
        if program == "rocmtune-tui" or "--console" in words:
            show_in_the_console(program, words)
        else:
            cli(*words)
