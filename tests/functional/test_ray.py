"""A real Ray cluster on loopback, with real engines and workers."""

import contextlib
import os
import signal
import socket
from dataclasses import replace

import loopback_cluster
import psutil
import pytest
from support.commands import our_processes, wait_for
from support.servers import faulty_run
from support.sessions import amd_environment

from rocmtune.core.engine import device_choice
from rocmtune.core.errors import InputError
from rocmtune.core.session import store
from rocmtune.core.session.records import Device
from rocmtune.core.workers.process import Done, Raised


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    for name, value in loopback_cluster.VARIABLES.items():
        monkeypatch.setenv(name, value)


def of_each(question):
    found = []
    for process in our_processes():
        with contextlib.suppress(psutil.Error):
            found += question(process)
    return found


def children():
    return of_each(lambda p: [p] * ("rocmtune.core.workers.worker_main" in p.cmdline()))


def test_a_lost_node_costs_only_its_running_trials(cli, faults, monkeypatch):
    runs = faults("gate", "segfault", "ms-1", "compile_error")
    with loopback_cluster.started() as cluster:
        doomed, _ = cluster.add_node(num_cpus=1), cluster.add_node(num_cpus=1)
        with monkeypatch.context() as other_software:
            other_software.setenv("FAULT_REVISION", "2")
            cluster.add_node(num_cpus=1)
        shapes = cli.shapes("4,32,64", "5,32,64")
        tuning = cli.tune_in_background(shapes, "--ray", cluster.address, "--sampler", "grid")
        wait_for(lambda: runs("ran-gate") == 2, timeout_s=200)
        listening = of_each(lambda p: [c for c in p.net_connections() if c.status == "LISTEN"])
        assert {each.laddr.ip for each in listening} <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}

        os.kill(doomed.all_processes["raylet"][0].process.pid, signal.SIGKILL)
        wait_for(lambda: any("is lost" in event.text for event in cli.load().events))
        cli.open_gate()
        said = tuning.communicate()[1]
        assert tuning.returncode == 0, said
        wait_for(lambda: not children())

    session = cli.load()
    assert "on 2 Ray nodes" in said
    assert "is left alone: it is of another kind (gemm/faulty kernel revision was 1, is 2)" in said
    outcomes = [(t.params.get("mode"), t.failure_kind) for t in session.trials.values()]
    expected = {None: None, "gate": None, "ms-1": None, "segfault": "crash"}
    assert sorted(outcomes, key=str) == sorted(
        [*expected.items(), ("compile_error", "compile")] * 2, key=str
    )
    assert len(session.verdicts) == 2
    [left] = [d for d in session.run.environment.devices if doomed.node_id[:6] not in d.node]
    proof = [m.devices for m in store.measurements_of(cli.session) if m.stage == "confirm"]
    assert {device for devices in proof for device in devices} == {str(left.index)}


def test_what_ray_cannot_do_is_refused_and_no_address_sticks(cli):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{ours.getsockname()[1]}"
        assert (
            "cannot join a Ray cluster" in cli.tune(cli.shapes(), "--ray", address, code=2).stderr
        )
        assert cli.load().settings.ray is None
        options = "--ray", address, "--session"
        assert "for kernels" in cli("tune", faulty_run(), *options, "a", code=2).stderr
        numbered = cli("tune", cli.shapes(), "--device", "1", *options, "b", code=2)
        assert "Ray says which GPUs are free" in numbered.stderr
    assert "HOST:PORT" in cli.tune(cli.shapes(), "--ray", "local", code=2).stderr


def node(arch, gpus):
    devices = tuple(Device(index, f"{arch}-{index}") for index in range(gpus))
    return Done(device_choice.InspectedNode(replace(amd_environment(arch), devices=devices), []))


NODES = {
    "a": node("gfx950", 3),
    "b": node("gfx942", 2),
    "c": Raised("GPU 0 and GPU 1 differ"),
    "d": node("gfx942", 2),
}


def test_only_the_commonest_kind_of_gpu_is_used():
    chosen = device_choice.choose_nodes(NODES, None)
    assert [(d.index, d.node, d.as_its_node_has_it.index) for d in chosen.environment.devices] == [
        (0, "b", 0),
        (1, "b", 1),
        (2, "d", 0),
        (3, "d", 1),
    ]
    assert [warning[:6] for warning in chosen.warnings] == ["node a", "node c"]


def test_a_resumed_session_keeps_to_its_kind():
    chosen = device_choice.choose_nodes(NODES, amd_environment("gfx950"))
    assert {device.node for device in chosen.environment.devices} == {"a"}
    with pytest.raises(InputError, match="c: GPU 0 and GPU 1 differ"):
        device_choice.choose_nodes({"c": NODES["c"]}, None)


def test_ray_is_imported_without_a_job_schedulers_gpu_mask(cli, tmp_path, monkeypatch):
    (package := tmp_path / "site/ray").mkdir(parents=True)
    (package / "__init__.py").write_text(
        "import os\nraise RuntimeError(f\"its mask is {os.getenv('ROCR_VISIBLE_DEVICES')}\")"
    )
    monkeypatch.setenv("PYTHONPATH", str(package.parent), prepend=os.pathsep)
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "0")
    result = cli("tune", "demo", "--session", cli.session, "--ray", "127.0.0.1:1", code=2)
    assert "the installed Ray cannot be used: its mask is None" in result.stderr
