"""The files for each stack, from sessions that are built by hand."""

import json
import shlex
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.backend_sessions import session_of, tunable
from support.commands import rows_of
from support.sessions import add_trial, add_verdict, amd_environment, new_session

from rocmtune.core.backends.export import REACH
from rocmtune.core.backends.gemm_workload import StackGemm
from rocmtune.core.backends.triton_moe.backend import entries
from rocmtune.core.backends.tunableop import backend
from rocmtune.core.errors import InputError
from rocmtune.core.measure.buffers import BenchmarkBuffers
from rocmtune.core.reports import export_formats
from rocmtune.core.session.records import Target
from rocmtune.core.session.summary import summarise
from rocmtune.core.tuning.modes import view_of
from rocmtune.core.tuning.optimize import tuned_tables


def test_torch_has_the_tunableop_functions_that_rocmtune_calls():
    names = "enable tuning_enable set_filename read_file get_results get_validators"
    assert set(names.split()) <= set(torch.cuda.tunable.__all__)


@given(
    firsts=st.sets(st.integers(2, 300), max_size=5),
    wins=st.dictionaries(st.integers(1, 400), st.booleans(), max_size=5),
)
def test_the_nearest_moe_entry_is_a_winner_only_near_its_own_count(firsts, wins):
    today = [(first, {"today": first}) for first in sorted({1, *firsts})]
    by_count = entries(today, {m: {"won": m} if won else None for m, won in wins.items()})
    for tokens in range(1, 700):
        taken = by_count[min(by_count, key=lambda count: abs(count - tokens))]
        if "won" in taken:
            assert taken["won"] / REACH <= tokens <= taken["won"] * REACH
            assert tokens == taken["won"] or tokens not in wins
        else:
            assert taken["today"] == max(first for first, _ in today if first <= tokens)
            assert not wins.get(tokens)


def test_sglang_gets_its_folders_and_keeps_its_own_tiles_for_the_second_gemm():
    facts = {
        "file": "E=8,N=64,block_shape=[128, 128].json",
        "today": [[1, [{"up": 1}, {"down": 1}]]],
    }
    writer = session_of(
        "moe_json", "fused_moe", (8, {"won": 1}, "faster", {"facts": facts}), stack="sglang"
    )
    written = export_formats.write(writer.session, "moe", Path("out"))
    assert written.activation == [f"export SGLANG_MOE_CONFIG_DIR={Path('out').absolute()}"]
    down = Path("out/configs/triton_3_6_0/E=8,N=64,block_shape=[128, 128]_down.json")
    assert json.loads(down.read_text()) == {
        **{count: {"down": 1} for count in ("1", "5", "13")},
        **{count: {"won": 1} for count in ("6", "8", "12")},
    }


def test_a_session_cannot_name_a_file_outside_the_output():
    facts = {"file": "../escaped.json", "today": [[1, [{}]]]}
    writer = session_of("moe_json", "fused_moe", (8, {"won": 1}, "faster", {"facts": facts}))
    with pytest.raises(InputError, match="no plain name"):
        export_formats.write(writer.session, "stack", Path("out"))


def aiter_case(m, params, outcome, family="bf16", **facts):
    Path("base.csv").write_text(
        "gfx,cu_num,M,N,K,bias,dtype,outdtype,scaleAB,bpreshuffle,libtype,solidx,splitK,us,kernelName\n"
        "gfx942,304,16,64,128,False,torch.bfloat16,torch.bfloat16,False,False,torch,0,0,1,native\n"
        if family == "bf16"
        else "gfx,cu_num,M,N,K,libtype,kernelId,splitK,us,kernelName\n"
    )
    key = {"gfx": "gfx942", "cu_num": "304", "M": str(m), "N": "64", "K": "128"}
    if family == "bf16":
        key |= dict.fromkeys(("bias", "scaleAB", "bpreshuffle"), "False")
        key |= dict.fromkeys(("dtype", "outdtype"), "torch.bfloat16")
    facts = {"family": family, "key": key, "base": "base.csv", "today": None, **facts}
    return m, params, outcome, {"facts": facts}


def test_under_atom_aiters_triton_needs_a_row_and_a_bucket_and_two_winners_cannot_share_one():
    today = {"M_LEQ_64": {"small": 1}, "any": {"large": 1}}
    triton = {"path": "/site/aiter/gfx942-GEMM-A16W16-N=64-K=128.json", "today": today}
    cases = [
        aiter_case(m, {"tile": m, "cache_modifier": ""}, "faster", triton=triton) for m in (12, 16)
    ]
    cases[0][3]["facts"]["today"] = {"libtype": "torch", "kernelName": "native"}
    written = export_formats.write(
        session_of("aiter", "triton", *cases, stack="atom").session, "aiter", Path("out")
    )

    rows = rows_of(Path("out/bf16_tuned_gemm.csv").read_text())
    assert [(row["M"], row["libtype"]) for row in rows] == [("16", "triton"), ("12", "torch")]
    _, _, source, destination = shlex.split(written.activation[1], comments=True)
    buckets = json.loads(Path(source).read_text())
    assert destination == triton["path"]
    assert [buckets[f"M_LEQ_{m}"] for m in (8, 16, 32, 128)] == [
        *({"small": 1}, {"tile": 16, "cache_modifier": None}, {"small": 1}, {"large": 1})
    ]
    assert "12x64x128 bf16 is left out" in written.warnings[0]


def test_a_ck_winner_gets_a_folder_to_be_built_in_and_warns_of_a_shape_that_it_captures():
    row = {"kernelId": 3, "splitK": 0, "kernelName": "ck_3"}
    cases = [aiter_case(m, row, o, "a8w8_blockscale") for m, o in ((32, "faster"), (24, "tie"))]
    written = export_formats.write(session_of("aiter", "ck", *cases).session, "stack", Path("out"))
    out = Path("out").absolute()
    assert Path("out/activate.sh").read_text().splitlines()[1:] == [
        f"export AITER_JIT_DIR={out}/aiter-jit",
        f"python3 {out}/a8w8_blockscale_tuned_gemm.prepare.py"
        " || unset AITER_CONFIG_GEMM_A8W8_BLOCKSCALE AITER_JIT_DIR",
    ]
    assert "24x64x128 bf16 has no win of its own" in written.warnings[0]


def test_sessions_that_export_to_one_folder_keep_each_others_winners():
    def export(writer):
        return export_formats.write(writer.session, "stack", Path("out"))

    def solutions():
        return {r["M"]: r["solidx"] for r in rows_of(Path("out/bf16_tuned_gemm.csv").read_text())}

    first, second = (
        session_of("aiter", "hipblaslt", aiter_case(m, {"solidx": m}, "faster"), name=f"s{m}")
        for m in (16, 256)
    )
    export(first), export(second)
    assert solutions() == {"16": "16", "256": "256"}
    first.session.trials[1].pinned = True
    export(first)
    assert solutions() == {"16": "0", "256": "256"}

    for m in (1, 2):
        export(session_of("tunableop", "tunableop", tunable(m, "faster"), name=f"t{m}"))
    assert Path("out/tunableop3.csv").read_text().count("Gemm_Hipblaslt") == 2
    assert len(Path("out/activate.sh").read_text().splitlines()) == 4

    Path("out/E=8.json").write_text("mine")
    facts = {"file": "E=8.json", "today": [[1, [{}]]]}
    written = export(session_of("moe_json", "fused_moe", (8, {"a": 1}, "faster", {"facts": facts})))
    assert [path.read_text() for path in Path("out").glob("E=*.bak")] == ["mine"]
    assert any("E=8.json.1.bak" in warning for warning in written.warnings)


def test_an_aiter_table_is_refused_where_the_rows_in_use_cannot_be_kept():
    writer = session_of("aiter", "hipblaslt", aiter_case(32, {"solidx": 5}, "faster", base=""))
    with pytest.raises(InputError, match=r"AITER is not installed.*run it beside your stack"):
        export_formats.write(writer.session, "aiter", Path("out.csv"))
    assert not Path("out.csv").exists()


@pytest.mark.parametrize(("elsewhere", "flags"), [("tie", 1), ("slower", 0)])
def test_an_attention_back_end_must_be_behind_on_no_shape(elsewhere, flags):
    cases = [(m, {"backend": "ROCM_AITER_FA"}, o, {}) for m, o in ((1, "faster"), (2, elsewhere))]
    session = session_of("vllm_attention", "backend", *cases).session
    written = export_formats.write(session, "attention", Path("out"))
    assert (
        written.activation == ["# add to `vllm serve`: --attention-backend ROCM_AITER_FA"] * flags
    )
    assert len(written.warnings) == 1 - flags
    assert (summarise(session).confirmed_speedup > 1) == flags


@pytest.mark.parametrize(
    ("outcomes", "phases"),
    [
        ({1: "faster"}, ["decode"]),
        ({1: "faster", 16: "slower"}, ["decode"]),
        ({1: "faster", 16: "faster"}, ["decode", "prefill"]),
        ({1: "faster", 16: "faster", 32: "slower"}, ["decode"]),
        ({1: "slower", 16: "faster", 32: "tie"}, ["prefill"]),
    ],
)
def test_sglang_gets_another_back_end_only_for_a_phase_in_which_that_was_ahead(outcomes, phases):
    today = {"spec": {"today": "aiter"}}
    cases = [(m, {"backend": "triton"}, outcome, today) for m, outcome in outcomes.items()]
    session = session_of("sglang_attention", "backend", *cases, stack="sglang").session
    assert export_formats.write(session, "attention", Path("out")).activation == [
        f"# add to `sglang.launch_server`: --{phase}-attention-backend triton" for phase in phases
    ]
    assert summarise(session).confirmed_speedup > 1
    how_to_apply = view_of(session).findings()[-1].content
    assert [each for each in ("decode", "prefill") if f"--{each}-att" in how_to_apply] == phases


def test_a_folders_flags_are_those_of_the_last_session_to_judge_each_and_are_verified_with_it():
    def flags_after(m, outcome):
        case = m, {"backend": "triton"}, outcome, {"spec": {"today": "aiter"}}
        writer = session_of(
            "sglang_attention", "backend", case, stack="sglang", name=f"{m}{outcome}"
        )
        export_formats.write(writer.session, "stack", Path("tuned"))
        return tuned_tables.of_export(Path("tuned"), 1)[0].params

    decode, prefill = ({f"--{each}-attention-backend": "triton"} for each in ("decode", "prefill"))
    assert flags_after(1, "faster") == decode
    assert flags_after(16, "faster") == decode | prefill
    assert flags_after(1, "slower") == prefill


def test_the_report_names_the_exports_back_end_where_two_would_do():
    cases = [(m, {"backend": name}, "faster", {}) for m, name in ((1, "SMALL"), (2, "LARGE"))]
    writer = session_of("vllm_attention", "backend", *cases)
    for target_id, other in ((1, "LARGE"), (2, "SMALL")):
        add_trial(
            writer, 11, 11, target_id=target_id, provider="backend", params={"backend": other}
        )
    [line] = export_formats.write(writer.session, "attention", Path("out")).activation
    assert line.endswith("LARGE") and "LARGE" in view_of(writer.session).findings()[-1].content


def test_a_back_end_that_only_the_search_found_ahead_is_judged_by_its_verdict():
    cases = [(m, {"backend": "ROCM_AITER_FA"}, "faster", {}) for m in (1, 2)]
    writer = session_of("vllm_attention", "backend", *cases)
    verdict = writer.session.verdicts[max(writer.session.verdicts)]
    verdict.outcome, verdict.speedup = "slower", 0.8
    writer.save(verdict)
    assert export_formats.write(writer.session, "attention", Path("out")).activation == []


def test_an_attention_change_needs_no_line_in_the_servers_log():
    case = 1, {"backend": "ROCM_AITER_FA"}, "faster", {}
    [change] = tuned_tables.of_session(
        session_of("vllm_attention", "backend", case).session, Path(), 1
    )
    assert (change.params, change.signs) == ({"--attention-backend": "ROCM_AITER_FA"}, [])


def test_inductors_own_lookup_takes_the_table_from_the_printed_lines():
    from torch._inductor import config
    from torch._inductor.runtime import triton_heuristics

    from rocmtune.core.backends.inductor import capture

    def kernel(name):
        function = type("Function", (), {"src": f"def triton_per_fused_{name}(x):\n    pass"})
        return type("Kernel", (), {"size_hints": {"x": 64}, "fn": function})

    writer = new_session(Path("session"), [], amd_environment())
    writer.save(Target(family="inductor", name="f", spec={"_key": capture.key_of(kernel("a_0"))}))
    add_trial(writer, 12, 12, is_baseline=True)
    add_verdict(writer, add_trial(writer, 9, 9, params={"XBLOCK": 512, "num_warps": 2}), "faster")
    lines = export_formats.write(writer.session, "inductor", Path("it's.json")).activation
    with config.patch(autotune_lookup_table={}, compile_threads=config.compile_threads):
        exec("\n".join(lines))
        found = triton_heuristics.lookup_autotune_config({"x": 64}, kernel("a_7").fn)
        assert (found.kwargs, found.num_warps) == ({"XBLOCK": 512}, 2)
        assert triton_heuristics.lookup_autotune_config({"x": 128}, kernel("a_0").fn) is None


@pytest.mark.parametrize(
    ("format_name", "path", "cause"),
    [
        ("aiter", "out", "no target of this session.*it has stack, tunableop"),
        ("stack", "out.csv", "give a folder"),
        ("tunableop", "r%d.csv", "in place of the %d"),
        ("tunableop", "a\nb.csv", "cannot stand in a line of shell"),
    ],
)
def test_an_output_that_would_not_load_is_refused(format_name, path, cause):
    writer = session_of("tunableop", "tunableop", tunable(1, "faster"))
    with pytest.raises(InputError, match=cause):
        export_formats.write(writer.session, format_name, Path(path))


@pytest.mark.parametrize("spec", [{}, {"bias": True}, {"B": 2}])
def test_a_tunableop_winner_is_checked_in_fresh_memory_and_with_atomics_allowed(monkeypatch, spec):
    monkeypatch.setattr(backend, "_tunable", lambda: mock.Mock(get_validators=dict))
    monkeypatch.setattr(backend, "is_loaded", lambda *_: True)
    usual = {"M": 4, "N": 8, "K": 16, "dtype": "bf16", "bias": False, "table": "a,b"}
    gemm = StackGemm.from_spec(usual | spec)
    kernel = backend.TunableOp().bind(gemm, {"solution": "Gemm_Rocblas_1"}, None)
    owner, name = (torch, "bmm") if "B" in spec else (torch.nn.functional, "linear")
    real, seen = getattr(owner, name), []

    def spy(*arguments, **options):
        is_fresh = "out" in options and bool(options["out"].isnan().all())
        seen.append((torch.are_deterministic_algorithms_enabled(), is_fresh))
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, spy)
    BenchmarkBuffers(gemm, torch.device("cpu"), 1, 1).check_alone(kernel, 3)
    assert seen == [(False, True)]
