"""An export's plug-in, loaded through its entry point by a program that has no rocmtune."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.backend_sessions import session_of, tunable
from support.paths import TESTS, stack_source
from support.sessions import CPU, add_trial, add_verdict, new_session

from rocmtune.core.backends.reliances.check import packages
from rocmtune.core.errors import InputError
from rocmtune.core.reports import export_formats
from rocmtune.core.serving.live_channel import Channel
from rocmtune.core.session.records import Discovery, Target
from rocmtune.core.tuning.optimize import changes, tuned_tables

HOST = [sys.executable, str(TESTS / "support/plug_in_host.py")]
TILES = {"block_m": 16, "block_n": 32, "block_k": 64, "num_warps": 4, "group_m": 1, "split_k": 1}
GEMM = {"M": 16, "N": 64, "K": 128, "dtype": "fp16", "bias": False}
GEMMS = [
    (GEMM, "rocmtune", TILES),
    (GEMM | {"bias": True}, "rocmtune", TILES | {"split_k": 2}),
    (GEMM | {"M": 1}, "rocmtune_gemv", {"block_n": 2, "block_k": 512, "num_warps": 2}),
]
CARRIED = {
    "gemm": ("gemm", "tunableop"),
    "attention": ("attention", "vllm_attention"),
    "sglang's attention": ("attention", "sglang_attention"),
    "norm": ("server_norm", "aiter_norm"),
}
NORM = {"M": 16, "N": 96, "dtype": "fp16"}, "rocmtune_norm", {"rows": 4, "stream": 0}


def source_of(package, release):
    return str(stack_source(package, release))


def exported(carried, winners, today=None, folder="s", **setup):
    family, backend = CARRIED[carried]
    toolchain = {"torch": str(torch.__version__)}
    environment = dataclasses.replace(CPU, **{"stack": "vllm", "toolchain": toolchain} | setup)
    writer = new_session(Path(folder), [], environment)
    for spec, provider, params in winners:
        writer.save(target := Target(family=family, name=str(spec), spec=spec))
        found = {"spec": {"today": today}} if today else tunable(16, "faster")[3]
        writer.save(Discovery(target_id=target.id, consumer=backend, **found))
        add_trial(writer, 12, 12, target_id=target.id, is_baseline=True)
        rival = add_trial(writer, 10, 10, target_id=target.id, provider=provider, params=params)
        add_verdict(writer, rival, "faster")
    return export_formats.write(writer.session, "stack", Path("tuned"))


def hosted(*scene, then=":"):
    line = f'. tuned/activate.sh && {then} && TRITON_INTERPRET=1 exec "$@"'
    ran = subprocess.run(["bash", "-c", line, "-", *HOST, *scene], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return json.loads(ran.stdout), ran.stderr


def test_our_gemm_runs_at_its_shapes_during_a_capture_and_nowhere_else():
    exported("gemm", GEMMS)
    found, log = hosted("gemm")
    assert max(error for error, _ in found.values()) < 1e-3
    ours = {name for name, (_, is_ours) in found.items() if is_ours}
    assert ours == {"linear", "compiled", "bias", "one row"}
    assert log.count("rocmtune's plug-in runs gemm") == 3
    assert not Path("tuned/plug-in/rocmtune_plug_in/live").exists()
    assert "TUNABLEOP" not in Path("tuned/activate.sh").read_text()


def test_it_does_nothing_without_its_variable():
    exported("gemm", GEMMS)
    assert hosted("gemm", then="unset ROCMTUNE_KERNELS") == ("not attached", "")


@pytest.mark.parametrize(
    ("setup", "cause"),
    [
        ({"stack_setup": {"vllm": "0.1"}}, "it is for vllm 0.1, and this is"),
        ({"toolchain": {"torch": "2.0"}}, "it is for torch 2.0, and this is"),
        ({"kind": "rocm", "name": "MI300X"}, "it is for MI300X, and"),
    ],
)
def test_on_another_setup_it_says_so_and_steps_aside(setup, cause):
    exported("gemm", GEMMS, **setup)
    found, log = hosted("gemm")
    assert found == "not attached" or not any(is_ours for _, is_ours in found.values())
    assert log.count("steps aside") == 1 and cause in log


def test_a_damaged_file_or_a_winner_that_cannot_run_leaves_the_server_to_torch():
    exported("gemm", [(GEMM, "rocmtune", TILES | {"block_k": 48}), GEMMS[2]])
    found, log = hosted("gemm")
    assert {name for name, (_, is_ours) in found.items() if is_ours} == {"one row"}
    assert "steps aside from gemm 16x64x128" in log
    Path("tuned/plug-in/gemm.json").write_text("{")
    found, log = hosted("gemm")
    assert found == "not attached" and "steps aside" in log


def test_several_sessions_export_to_one_place_if_their_setup_is_the_same():
    exported("gemm", GEMMS[:1], stack_setup={"VLLM_PLUGINS": "theirs"})
    exported("gemm", GEMMS[1:], folder="second")
    assert len(json.loads(Path("tuned/plug-in/gemm.json").read_text())["entries"]) == 3
    assert "VLLM_PLUGINS=theirs,rocmtune_plug_in" in Path("tuned/activate.sh").read_text()
    with pytest.raises(InputError, match="is not of this stack and GPU"):
        exported("gemm", GEMMS, folder="third", stack_setup={"vllm": "0.1"})


@pytest.mark.parametrize("release", packages()["vllm"].releases)
def test_vllms_own_attention_takes_the_tiles_near_their_size_and_stays_right(release):
    source = source_of("vllm", release)
    layer = {"H": 4, "HKV": 1, "K": 32, "N": 80, "dtype": "fp16", "causal": True}
    written = exported(
        "attention",
        [
            (
                layer | {"B": 1, "M": 18, "decodes": 2},
                "triton_attn",
                {"BLOCK_M": 64, "TILE_SIZE": 64},
            ),
            (layer | {"B": 4, "M": 1}, "triton_attn", {"BLOCK_M": 32, "TILE_SIZE": 64}),
        ],
        today="ROCM_ATTN",
    )
    assert any("--attention-backend TRITON_ATTN" in line for line in written.activation)
    change, _ = tuned_tables.of_export(Path("tuned"), 1)
    assert change.params["--attention-backend"] == "TRITON_ATTN" and change.signs
    found, _ = hosted("attention", source)
    assert max(error for error, _ in found.values()) < 2e-3
    assert {name: launch for name, (_, launch) in found.items()} == {
        "prefill": [64, 64, False],
        "decoding": [32, 64, True],
        "far": [16, 32, False],
    }


@pytest.mark.parametrize(("platform", "usual_rows"), [("rocm", 64), ("cuda", 128)])
@pytest.mark.parametrize("release", packages()["sglang"].releases)
def test_sglangs_own_attention_takes_the_tiles_near_their_size_and_stays_right(
    release, platform, usual_rows
):
    source = source_of("sglang", release)
    layer = {"H": 4, "HKV": 1, "K": 32, "N": 80, "dtype": "fp16", "causal": True}
    winners = [
        # Tiles of fewer rows than SGLang's need a larger grid, or some tokens get no result.
        (layer | {"B": 1, "M": 18, "decodes": 2}, "triton", {"BLOCK_M": 16, "BLOCK_N": 32}),
        (layer | {"B": 4, "M": 1}, "triton", {"BLOCK_N": 64, "num_warps": 2}),
        (layer | {"B": 4, "M": 1, "H": 1}, "triton", {"BLOCK_N": 16}),
    ]
    exported("sglang's attention", winners, today="aiter", stack="sglang")
    found, log = hosted("sglang_attention", source, platform)
    assert all(error < 2e-3 for error, _ in found.values()) and "steps aside" not in log
    assert {name: tiles for name, (_, tiles) in found.items()} == {
        "prefill": [16, 32],
        "far": [usual_rows, 64],
        "capped": [usual_rows, 64],
        "decoding": [None, 64],
        "ungrouped": [None, 16],
    }


@pytest.mark.parametrize(
    ("stack", "release"), [(s, each) for s in ("vllm", "sglang") for each in packages()[s].releases]
)
def test_our_norm_replaces_aiters_near_its_size_during_a_capture_and_nowhere_else(stack, release):
    source = source_of(stack, release)
    exported("norm", [NORM], stack=stack)
    found, log = hosted("norm", source)
    assert all(error < 2e-3 for error, _ in found.values())
    ours = {name for name, (_, is_ours) in found.items() if is_ours}
    assert ours == {"plain", "near"} | ({"in place"} & found.keys())
    assert log.count("plug-in runs norm 96 fp16 at about 16 tokens") == 1


def test_a_norm_that_cannot_run_leaves_the_server_to_aiter():
    exported("norm", [(*NORM[:2], {"rows": 3, "stream": 0})])
    found, log = hosted("norm", source_of("vllm", packages()["vllm"].releases[-1]))
    assert not any(is_ours for _, is_ours in found.values()) and "steps aside from norm" in log


@pytest.mark.parametrize("name", ["VLLM_BATCH_INVARIANT", "SGLANG_ENABLE_DETERMINISTIC_INFERENCE"])
def test_a_server_whose_answers_must_not_depend_on_the_batch_gets_no_winner(name):
    exported("gemm", GEMMS)
    for value, is_used in ((1, False), (0, True)):
        found, log = hosted("gemm", then=f"export {name}={value}")
        assert any(is_ours for _, is_ours in found.values()) == is_used == (name not in log)


def test_each_change_adds_its_plug_in_to_the_lists_that_the_baseline_has():
    cases = [(16, TILES, "faster", tunable(16, "faster")[3])]
    [first] = tuned_tables.of_session(
        session_of("tunableop", "rocmtune", *cases).session, Path(), 1
    )
    exported("gemm", GEMMS)
    second, files = tuned_tables.of_export(Path("tuned"), 2)
    assert "plug-in/gemm.json" in files and first.signs and second.signs
    baseline = type(
        "Command", (), {"baseline_value": lambda _, n: {"PYTHONPATH": "/own"}.get(n, "default")}
    )
    for change in (first, second):
        changes.extend_the_lists_of(baseline(), change)
    folders = "/b/tuned/gemm/plug-in:/b/tuned/given-2/plug-in"
    assert changes.params_of([first, second], "/b") == {
        "PYTHONPATH": f"/own:{folders}",
        "ROCMTUNE_KERNELS": folders,
    }


def test_the_routing_is_read_from_replays_and_plain_steps_and_only_on_request():
    channel = Channel("vllm")
    env = os.environ | channel.variables({})
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*HOST, "routing"], env=env, **pipes) as host:
        host.stdout.readline()
        assert channel.watch_the_routing(is_on=True) == []
        print(file=host.stdin, flush=True)
        host.stdout.readline()
        assert channel.watch_the_routing(is_on=False) == [[4, 8, 3, 3], [6, 8, 2, 6]]
        host.communicate("\n")
    channel.close()
