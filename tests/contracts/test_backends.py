"""What every backend guarantees, and that one can be added from outside the tree."""

import dataclasses
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from support import installed_aiter
from support.backend_sessions import session_of, tunable
from support.paths import TESTS
from support.sessions import amd_environment

from rocmtune.core.backends import activation, registry, stack_exports
from rocmtune.core.backends.backend import Backend
from rocmtune.core.errors import InputError
from rocmtune.core.kernels import registry as kernel_registry
from rocmtune.core.reports import export_formats
from rocmtune.core.session.optimization import FILES
from rocmtune.core.tuning.optimize import tuned_tables

BACKENDS = registry.backends()
EXPORTING = [name for name, backend in BACKENDS.items() if backend.export_formats]
AWKWARD_FOLDER = Path("it's $HOME")

DEVICE = {"gfx": "gfx942", "cu_num": "304"}
GEMM_KEY = DEVICE | {"M": "16", "N": "64", "K": "128"}
MOE_KEY = DEVICE | {
    **{"token": "16", "model_dim": "128", "inter_dim": "64", "expert": "8", "topk": "2"},
    **dict.fromkeys(("dtype", "q_dtype_a", "q_dtype_w"), "torch.bfloat16"),
    **{"act_type": "ActivationType.Silu", "q_type": "QuantType.No"},
    **{"use_g1u1": "1", "doweight_stage1": "0"},
}
TILES = {"path": "/site/aiter/GEMM-A16W16-N=64-K=128.json", "today": {"any": {"tile": 1}}}


def table_facts(kind, key):
    return {"family": kind, "key": key, "base": f"{kind}.csv", "today": None}


# By backend: a winner's provider and parameters, and the fields of its target's discovery.
WINNERS = {
    "aiter": (
        "ck",
        {"kernelId": 3, "splitK": 0, "kernelName": "ck_3"},
        {"facts": table_facts("a8w8_blockscale", GEMM_KEY)},
    ),
    "aiter_moe": ("tuner", {"kernelName1": "up"}, {"facts": table_facts("fmoe", MOE_KEY)}),
    "aiter_norm": ("rocmtune_norm", {"rows": 1, "num_warps": 4, "stream": 0}, {}),
    "aiter_triton": ("triton", {"tile": 2, "cache_modifier": ""}, {"facts": {"triton": TILES}}),
    "inductor": ("blocks", {"XBLOCK": 512, "num_warps": 2}, {}),
    "moe_json": (
        "fused_moe",
        {"a": 2},
        {"facts": {"file": "E=8.json", "today": [[1, [{"a": 1}]]]}},
    ),
    "mxfp4_moe": ("matmul_ogs", {"block_m": 32}, {"facts": {"layer": {"N": 64, "K": 128}}}),
    "sglang_attention": ("triton", {"BLOCK_M": 32, "BLOCK_N": 64}, {}),
    "tunableop": ("tunableop", tunable(16, "faster")[1], tunable(16, "faster")[3]),
    "vllm_attention": ("backend", {"backend": "ROCM_AITER_FA"}, {}),
}


def session_with_a_winner(name, outcome="faster"):
    Path("a8w8_blockscale.csv").write_text(f"{','.join(GEMM_KEY)},libtype,kernelId,us,kernelName\n")
    Path("fmoe.csv").write_text(f"{','.join(MOE_KEY)},us,kernelName1\n")
    provider, params, found = WINNERS[name]
    case, stack = (16, params, outcome, found), "sglang" if "sglang" in name else "vllm"
    session = session_of(name, provider, case, stack=stack, name=outcome).session
    session.targets[1].spec["_key"] = "hash"
    return session


def everything_of(session):
    return stack_exports.export_of(session, stack_exports.EVERYTHING, AWKWARD_FOLDER)


def test_the_backends_load_without_torch_or_any_stack():
    program = """import sys
from rocmtune.core.backends import registry
assert registry.families() and registry.export_formats()
print(sorted({"torch", "triton", "vllm", "sglang", "aiter"} & set(sys.modules)))"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


@pytest.mark.parametrize("name", BACKENDS)
def test_a_backend_has_a_family_of_its_name_whose_providers_can_go_to_a_worker(name):
    family = BACKENDS[name].make_family()
    assert family.name == name == kernel_registry.family(name).name
    assert family.providers is not BACKENDS[name].make_family().providers
    assert family.workload or family.external_timer
    assert len(family.all_providers) == 1 + len(family.providers)
    for provider in family.all_providers.values():
        assert pickle.loads(pickle.dumps(provider)).name == provider.name


@pytest.mark.parametrize("name", BACKENDS)
def test_a_backend_with_candidates_can_export_them_and_tell_that_they_are_loaded(name):
    backend = BACKENDS[name]
    family = backend.make_family()
    has_candidates = bool(family.providers or family.external_timer)
    can_tell = any(
        getattr(type(backend), method) is not getattr(Backend, method)
        for method in ("is_loaded", "check_loaded")
    )
    assert has_candidates == can_tell == bool(backend.export_formats) == (name in WINNERS)


@pytest.mark.parametrize("name", BACKENDS)
def test_a_backend_is_unavailable_on_a_cpu_and_says_why(name):
    environment = dataclasses.replace(amd_environment(), kind="cpu")
    for row in BACKENDS[name].availability(environment):
        assert row.why_not
        assert row.sample or not row.sample_text


@pytest.mark.parametrize("name", EXPORTING)
def test_only_a_win_changes_an_export_and_making_one_writes_nothing(name):
    won, tied = (everything_of(session_with_a_winner(name, each)) for each in ("faster", "tie"))
    assert won.files != tied.files
    assert any("nothing new will run" in warning for warning in tied.warnings)
    assert not any("nothing new will run" in warning for warning in won.warnings)
    assert all(path.is_relative_to(AWKWARD_FOLDER.absolute()) for path in won.files)
    assert not AWKWARD_FOLDER.exists()
    assert won.steps and pickle.loads(pickle.dumps(won.steps)) == won.steps


@pytest.mark.parametrize("name", EXPORTING)
def test_a_shell_that_sources_the_script_gets_the_exports_variables(name):
    export = everything_of(session_with_a_winner(name))
    export.write_files()
    # A table's own script needs the library, so here it only succeeds.
    program = 'python3() { :; }; source "$0" && env -0'
    script = AWKWARD_FOLDER / activation.SCRIPT_NAME
    command = ["env", "-u", "PYTHONPATH", "bash", "-c", program, script]
    ran = subprocess.run(command, capture_output=True, text=True, check=True)
    found = dict(each.split("=", 1) for each in ran.stdout.split("\0") if each)
    assert not ran.stderr
    assert {variable: found[variable] for variable in export.env} == export.env
    assert activation.read_variables(script) == export.env


@pytest.mark.parametrize("name", EXPORTING)
def test_facts_are_stored_as_they_were_read_and_damaged_ones_are_refused(name):
    session, model = session_with_a_winner(name), BACKENDS[name].facts_model
    discovery = session.discoveries[1]
    assert json.dumps(model.of(discovery).stored()) == json.dumps(discovery.facts)
    for field in list(discovery.facts):
        with (
            mock.patch.object(discovery, "facts", discovery.facts | {field: 7}),
            pytest.raises(InputError, match=f"facts about target 1 are damaged .{field}"),
        ):
            everything_of(session)


@pytest.mark.parametrize("name", EXPORTING)
def test_a_servers_change_can_be_moved_and_a_table_in_it_can_be_seen_in_the_log(name):
    session = session_with_a_winner(name)
    with mock.patch.object(tuned_tables, "prepare"):
        changes = list(tuned_tables.of_session(session, Path("root"), 1))
    export = everything_of(session)
    assert len(changes) == bool(export.env or export.flags)
    for change in changes:
        assert change.params.keys() == {*export.env, *export.flags}
        assert str(Path.cwd()) not in str(change.params)
        assert bool(change.signs) == bool(change.files) == (FILES in str(change.params))


def test_inductors_step_does_what_its_lines_do():
    from torch._inductor import config

    export = stack_exports.export_of(session_with_a_winner("inductor"), "inductor", AWKWARD_FOLDER)
    export.write_files()
    effects = []
    for take in (export.steps[0].apply, lambda: exec("\n".join(export.lines), {})):
        with config.patch(autotune_lookup_table={}, compile_threads=8):
            take()
            effects.append((config.autotune_lookup_table["hash"]["XBLOCK"], config.compile_threads))
    assert effects == [(512, 1)] * 2


def test_a_plugin_with_neither_hook_is_refused(monkeypatch):
    monkeypatch.setenv("ROCMTUNE_PLUGIN", "json")
    registry.backends.cache_clear()
    with pytest.raises(InputError, match="names json, which has neither"):
        registry.backends()


def test_a_backend_from_one_module_outside_the_tree_is_tuned_checked_and_exported(cli, monkeypatch):
    installed_aiter.install("stand_in", cli.folder / "site", monkeypatch)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(TESTS), os.environ["PYTHONPATH"]]))
    monkeypatch.setenv("ROCMTUNE_PLUGIN", "support.plugin_backend")
    cli.tune("softmax:M=8,N=64", "--stack", "atom")
    [rival] = [trial for trial in cli.load().trials.values() if not trial.is_baseline]
    assert (rival.provider, rival.params, rival.state) == ("rows", {"rows": 8}, "complete")
    cli("pin", cli.session, rival.id)

    result = cli("export", cli.session, "--format", "chunks", "-o", "out")
    assert "trying the chunks export" in result.stderr and "warning" not in result.stderr
    assert result.stdout == f"export CHUNKS_TABLE={cli.folder}/out/chunks.json\n"
    assert json.loads(Path("out/chunks.json").read_text()) == {"64": 8}

    cli("export", cli.session, "--format", "stack", "-o", "all", "--no-check")
    assert Path("all/activate.sh").read_text() == result.stdout.replace("/out/", "/all/")


def test_a_format_that_would_have_no_file_says_so():
    session = session_with_a_winner("aiter_triton")
    with pytest.raises(InputError, match="aiter-profile has nothing to write"):
        export_formats.write(session, "aiter-profile", Path("profile.csv"))
