"""`plan`, `estimate`, `ceiling` and the performance database, by command and in the console."""

import json
import re
import subprocess
from pathlib import Path

import pytest
from support.commands import rows_of
from support.consoles import opened, until
from support.estimates import (
    DENSE,
    HEADER,
    HUGE,
    folder_of,
    request_of,
    true_us,
)

from rocmtune.core.planning import exports
from rocmtune.core.planning.plan import plan
from rocmtune.tui.app import Console

LIMITS = {"ttft_mean_ms": 2000, "tpot_mean_ms": 30}


TABLE = "gfx,cu_num,M,N,K,bias,dtype,outdtype,scaleAB,bpreshuffle,libtype,solidx,splitK,us,kernelName,err_ratio,tflops,bw\n"  # noqa: E501


def test_a_plan_takes_its_lengths_and_its_hit_rate_from_a_trace(cli):
    requests = [
        {"timestamp": 100 * n, "input_length": 2048, "output_length": 100, "hash_ids": [0, 1, 2, n]}
        for n in range(3, 33)
    ]
    Path("trace.jsonl").write_text("\n".join(map(json.dumps, requests)))
    planning = ("plan", "--model", folder_of(DENSE), "--system", "mi300x", "--gpus", 2)

    def ttft_ms(*more):
        report = json.loads(cli(*planning, "--traffic", "trace.jsonl", "--json", *more).stdout)
        first = next(p for p in report["points"] if p["layout"].startswith("tp=2"))
        return report["subject"], first["ttft_mean_ms"]

    subject, warm_ms = ttft_ms("--run-file", "run.toml")
    assert subject.endswith("2048/100 tokens, 72% prefix hits")
    assert "trace.jsonl" in Path("run.toml").read_text()
    assert warm_ms < ttft_ms("--prefix-hit-rate", "0")[1] / 2


def test_a_plan_ranks_by_throughput_within_the_limits_and_exports_three_ways(cli):
    cli(
        *("plan", "--model", folder_of(DENSE), "--system", "MI300X", "--tpot", 30, "--ttft", 2000),
        *("-o", "plan.csv", "--script", "serve.sh", "--run-file", "run.toml"),
    )
    rows = rows_of(Path("plan.csv").read_text())
    assert {row["origin"] for row in rows} == {"modelled"}
    within = [row for row in rows if row["meets_limits"] == "True"]
    assert all(float(r["tpot_mean_ms"]) <= 30 and float(r["ttft_mean_ms"]) <= 2000 for r in within)
    validated = [row for row in within if not re.search("pp|disaggregated", row["unvalidated"])]
    best = max(validated, key=lambda row: float(row["tok_s_per_gpu"]))
    assert (best["option"], best["is_best_load"], best["on_front"]) == ("1", "True", "True")
    low, value, high = (float(best[f"tok_s_per_gpu{end}"]) for end in ("_low", "", "_high"))
    assert low < value < high and "bf16 weights" in best["unvalidated"]
    assert any(row["layout"].startswith("prefill") for row in rows)

    assert "MODELLED, NOT MEASURED" in Path("serve.sh").read_text()
    subprocess.run(["bash", "-n", "serve.sh"], check=True)
    assert 'evaluation = "hybrid"' in Path("run.toml").read_text()
    assert "x MI300X" in cli("tune", "run.toml", "--dry-run").stdout
    Path("run.toml").write_text(Path("run.toml").read_text().replace("mi300x", "mi355x"))
    assert "x MI355X" in cli("tune", "run.toml", "--dry-run").stdout
    assert "x MI325X" in cli("tune", "run.toml", "--dry-run", "--system", "mi325x").stdout


def test_imported_results_are_drawn_as_measured_and_pull_the_estimates(cli):
    def tp8(origin):
        arguments = "--model", folder_of(DENSE), "--system", "mi300x", "--json"
        points = json.loads(cli("plan", *arguments).stdout)["points"]
        wanted = origin, "tp=8", 16
        return next(p for p in points if (p["origin"], p["layout"][:4], p["load"]) == wanted)

    slow_ms = round(1.5 * tp8("modelled")["tpot_mean_ms"], 1)
    Path("own.csv").write_text(
        f"{HEADER},tpot_mean_ms,output_tok_s\n"
        f"dense,mi300x,vllm,8,1024,1024,16,{slow_ms},{15500 / slow_ms}\n"
    )
    cli("perfdb", "import", "own.csv", "--models", "models")
    assert tp8("measured")["tpot_mean_ms"] == slow_ms
    assert tp8("modelled")["tpot_mean_ms"] > 0.85 * slow_ms


def test_estimate_prints_each_row_again_in_order_and_reads_no_result(cli):
    folder_of(DENSE), folder_of(HUGE, "huge")
    Path("rows.csv").write_text(
        f"note,{HEADER},tpot_mean_ms\n"
        "=1+1,dense,mi355x,atom,8,1024,1024,64,1\n"
        "b,huge,mi300x,vllm,1,1024,1024,4,\n"
        "c,dense,mi355x,atom,8,1024,1024,64,999\n"
    )
    result = cli("estimate", "--batch", "rows.csv", "--models", "models")
    first, unfit, last = rows_of(result.stdout)
    assert [row["note"] for row in (first, unfit, last)] == ["'=1+1", "b", "c"]
    figures = ["est_output_tok_s", "est_tpot_ms", "est_ttft_ms"]
    assert all(float(first[name]) == float(last[name]) > 0 for name in figures)
    assert [unfit[name] for name in figures] == [""] * 3 and "does not fit" in unfit["est_note"]
    assert "rows.csv, line 3: it does not fit" in result.stderr


async def test_the_console_shows_a_plan_as_modelled_and_exports_the_selected_option():
    request = request_of(gpus=2, limits_ms=LIMITS)
    forecast = plan(request)
    app = Console(plan=(forecast, request))
    async with opened(app) as pilot:
        await until(pilot, "modelled best: tp=2, ~")
        await pilot.press("j", "enter")
        await until(pilot, "UNVALIDATED")
        await until(pilot, forecast.options[1].name)
        await pilot.press("escape", "e", *"serve.sh", "enter")
        await until(pilot, Path("serve.sh").exists)
    assert Path("serve.sh").read_text() == exports.script_of(forecast, 2)


def test_aiters_table_is_imported_queried_and_forgotten(cli):
    cells = "8192,8192,False,torch.bfloat16,torch.bfloat16,False,False,asm,1,0"
    lines = [f"gfx942,304,{m},{cells},{true_us(m)},k,0,0,0\n" for m in (16, 32, 64)]
    Path("t.csv").write_text(TABLE + "".join(lines) + f"gfx942,304,128,{cells},-1,k,0,0,0\n")
    assert "3 results of gfx942/304" in cli("perfdb", "import", "t.csv").stderr
    cli("perfdb", "import", "t.csv", "missing.csv", "--system", "mi325x", code=2)
    assert "mi325x" not in cli("perfdb", "list").stdout

    query = "perfdb", "query", "gemm:M=16,48,N=8192,K=8192", "--system", "mi300x"
    exact, between = rows_of(cli(*query).stdout)
    assert (float(exact["time_us"]), exact["timings_of"]) == (58, "aiter tables")
    assert (exact["origin"], between["origin"]) == ("measured", "interpolated")
    cli("perfdb", "forget", "t.csv")
    assert "has no timing" in cli(*query, "--mode", "silicon", code=2).stderr


def test_the_ceiling_command_says_how_close_a_result_comes(cli):
    config = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 128, "vocab_size": 640}
    Path("config.json").write_text(
        json.dumps(config | {"num_attention_heads": 4, "num_hidden_layers": 3})
    )
    arguments = ["config.json", "--gpu", "MI355X", "--gpus", "2", "--isl", "90", "--osl", "20"]
    report = json.loads(cli("ceiling", *arguments, "--measured", "1e7", "--json").stdout)
    weight_bytes, kv_bytes = 2 * (3 * (4 * 64 * 64 + 3 * 64 * 128) + 640 * 64), 2 * 3 * 2 * 64 * 100
    assert report["tok_s"] == pytest.approx(2 * 7.12e12 / (weight_bytes + kv_bytes))
    assert (report["attainment"], report["origin"]) == (
        pytest.approx(1e7 / report["tok_s"]),
        "modelled",
    )
