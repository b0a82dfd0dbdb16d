"""A planned script, run by bash with stand-ins for the servers and the router."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support.commands import rows_of
from support.estimates import SPARSE, request_of

from rocmtune.core.planning import exports
from rocmtune.core.planning.plan import plan

# It notes how it was started. The router then ends, once it has seen every server start.
STAND_IN = f"""#!{sys.executable} -S
import json, os, sys, time
if sys.argv[1] == "-c":
    sys.exit()
is_router = "--policy" in sys.argv
with open("starts", "a") as file:
    file.write(json.dumps([is_router, os.getpid(), sys.argv, dict(os.environ)]) + "\\n")
while not is_router or len(open("starts").readlines()) <= int(os.environ["SERVERS"]):
    time.sleep(0.02)
sys.exit(7)
"""
PROGRAMS = ("vllm", "vllm-router", "python3", "atomesh")


def run(framework, gpus, name, programs=PROGRAMS, **variables):
    forecast = plan(request_of(SPARSE, gpus, framework=framework))
    number = next(n for n, each in enumerate(forecast.options, 1) if each.name.startswith(name))
    Path("serve.sh").write_text(exports.script_of(forecast, number))
    Path("bin").mkdir()
    for program in programs:
        Path("bin", program).write_text(STAND_IN)
        Path("bin", program).chmod(0o755)
    env = {"PATH": str(Path("bin").absolute()), **variables}
    command = ["/bin/bash", "serve.sh", "--seed", "a b"]
    ended = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    lines = Path("starts").read_text().splitlines() if Path("starts").exists() else []
    return ended, sorted(map(json.loads, lines), key=lambda start: start[0])


def after(words, *flags):
    return words[words.index(next(flag for flag in flags if flag in words)) + 1]


def url_of(words):
    return f"http://{after(words, '--host')}:{after(words, '--server-port', '--port')}"


@pytest.mark.parametrize("framework", ["vllm", "sglang", "atom"])
@pytest.mark.parametrize("name", ["2 x tp=1", "prefill 1 x tp=1"])
def test_the_router_is_told_of_every_server_and_all_end_with_it(framework, name):
    ended, [*servers, (_, _, router, _)] = run(framework, 2, name, SERVERS="2")
    assert ended.returncode == 7, ended.stderr
    assert sorted(env["HIP_VISIBLE_DEVICES"] for *_, env in servers) == ["0", "1"]
    assert url_of(router) == "http://127.0.0.1:8000" and "--seed" not in router
    for _, pid, words, _ in servers:
        assert words[-2:] == ["--seed", "a b"] and after(words, "--host") == "127.0.0.1"
        assert url_of(words) in router
        if name.startswith("prefill"):
            is_prefill = "prefill" in words or "kv_producer" in " ".join(words)
            assert after(router, "--prefill" if is_prefill else "--decode") == url_of(words)
        assert not psutil.pid_exists(pid)


def test_without_its_router_a_script_starts_nothing_and_says_where_to_get_it():
    ended, starts = run("vllm", 2, "2 x tp=1", programs=["vllm"])
    assert (ended.returncode, starts) == (1, []) and "pip install vllm-router" in ended.stderr


def test_across_nodes_each_starts_its_own_servers_and_the_first_routes_to_all():
    nodes = {"NODE": "1", "NODES": "127.0.0.2 127.0.0.3"}
    _, [*servers, (_, _, router, _)] = run("vllm", 16, "4 x tp=4", SERVERS="2", **nodes)
    assert {url_of(words) for _, _, words, _ in servers} == {
        "http://127.0.0.2:8100",
        "http://127.0.0.2:8101",
    }
    assert {env["HIP_VISIBLE_DEVICES"] for *_, env in servers} == {"0,1,2,3", "4,5,6,7"}
    assert router[-2:] == ["http://127.0.0.3:8102", "http://127.0.0.3:8103"]


def test_the_command_of_several_servers_is_one_line_of_bash():
    rows = rows_of(exports.as_table(plan(request_of(SPARSE, 4))))
    commands = {row["command"] for row in rows if "router" in row["command"]}
    assert commands and not any(" | " in command for command in commands)
    subprocess.run(["bash", "-n"], input="\n".join(commands), text=True, check=True)
