"""`plan` and `estimate`, from the command line and in the console."""

import json
import subprocess
from pathlib import Path

import pytest
from support.commands import rows_of
from support.consoles import opened, until
from support.estimates import DENSE, HUGE, SPARSE, folder_of

from rocmtune.core.errors import InputError
from rocmtune.core.estimate import batch
from rocmtune.core.estimate.deployment import Demand
from rocmtune.core.planning import exports, roles
from rocmtune.core.planning.plan import PlanRequest, plan
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.run_config import describe
from rocmtune.tui.app import Console

HEADER = "model_config,gpu,framework,tp,isl,osl,concurrency"
LIMITS = {"ttft_mean_ms": 2000, "tpot_mean_ms": 30}


def request_of(config=DENSE, gpus=8, **options):
    return PlanRequest(folder_of(config), "mi300x", gpus, Demand(2048, 256, 1), **options)


def estimated(text):
    folder_of(DENSE), folder_of(HUGE, "huge")
    Path("rows.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    table, warnings = batch.estimated_table(Path("rows.csv"), Path("models"), "hybrid", None)
    return rows_of(table), warnings


def test_a_plan_ranks_by_throughput_within_the_limits_and_exports_three_ways(cli):
    cli(
        *("plan", "--model", folder_of(DENSE), "--system", "MI300X", "--tpot", 30, "--ttft", 2000),
        *("-o", "plan.csv", "--script", "serve.sh", "--run-file", "run.toml"),
    )
    rows = rows_of(Path("plan.csv").read_text())
    assert {row["origin"] for row in rows} == {"modelled"}
    within = [row for row in rows if row["meets_limits"] == "True"]
    assert all(float(r["tpot_mean_ms"]) <= 30 and float(r["ttft_mean_ms"]) <= 2000 for r in within)
    best = max(within, key=lambda row: float(row["tok_s_per_gpu"]))
    assert (best["option"], best["is_best_load"], best["on_front"]) == ("1", "True", "True")
    low, value, high = (float(best[f"tok_s_per_gpu{end}"]) for end in ("_low", "", "_high"))
    assert low < value < high and "bf16 weights" in best["unvalidated"]
    assert any(row["layout"].startswith("prefill") for row in rows)

    assert "MODELLED, NOT MEASURED" in Path("serve.sh").read_text()
    subprocess.run(["bash", "-n", "serve.sh"], check=True)
    assert 'evaluation = "hybrid"' in Path("run.toml").read_text()
    cli("tune", "run.toml", "--dry-run")


@pytest.mark.parametrize("framework", ["vllm", "sglang", "atom"])
def test_each_command_says_the_layout_that_was_estimated(framework):
    forecast = plan(request_of(SPARSE, 4, framework=framework))
    single = [option for option in forecast.options if option.params]
    assert {"ep", "pp=2", "dp=2"} <= {word for option in single for word in option.name.split()}
    for option in single:
        text = option.script[-1].removesuffix(' "$@"')
        command = ServerCommand(describe(None, {"server": {"command": text}}).run)
        assert roles.layout_of(command, {}).name == option.name
    for option in (each for each in forecast.options if each.name.startswith("prefill")):
        masks = [line.split()[0].partition("=")[2] for line in option.script if "VISIBLE" in line]
        assert sorted(",".join(masks).split(",")) == list("0123")[: option.gpus]


def test_a_script_says_what_is_wrong_with_its_plan():
    short = DENSE | {"max_position_embeddings": 2048}
    forecast = plan(request_of(short, 2, limits_ms={"tpot_mean_ms": 1}))
    text = exports.script_of(forecast)
    assert "MISSES THE LIMITS" in text and "context is 2048 tokens" in text


def test_no_load_is_offered_at_which_streams_only_queue():
    [alone] = plan(request_of(gpus=1)).options
    assert alone.results[-1].load == int(alone.results[-1].metrics["kv_cache_requests"])


def test_each_node_starts_only_its_own_servers():
    forecast = plan(request_of(gpus=16))
    number = next(n for n, o in enumerate(forecast.options, 1) if o.name.startswith("prefill"))
    script = "vllm() { echo $HIP_VISIBLE_DEVICES; }\n" + exports.script_of(forecast, number)
    for node in ("1", "2"):
        masks = subprocess.check_output(["bash", "-c", f"NODE={node}\n{script}"], text=True)
        assert sorted(masks.replace(",", " ").split()) == list("01234567")


def test_what_cannot_fit_is_listed_with_its_cause_and_has_no_script():
    forecast = plan(request_of(HUGE, 4))
    assert forecast.options[0].results and "does not fit" in forecast.options[-1].refusal
    with pytest.raises(InputError, match="has no command: it does not fit"):
        exports.script_of(forecast, len(forecast.options))
    with pytest.raises(InputError, match=r"no layout can be estimated.*does not fit"):
        plan(request_of(HUGE, 2))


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


def test_rows_are_read_as_a_spreadsheet_saves_them():
    [plain], _ = estimated(f"{HEADER},gpu_mem_util\ndense,mi300x,vllm,2,1024,256,8,0.5\n")
    header = HEADER.upper().replace(",", ";").replace("_", " ")
    text = f"sep=;\r\n{header};gpu_mem_util\r\n\r\ndense; MI300X;vLLM;2.0;1024;256;8;0,5\r\n"
    [saved], _ = estimated(text.encode("utf-16"))
    assert saved["est_tpot_ms"] == plain["est_tpot_ms"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("dense,mi9000,vllm,8,1024,256,8", "no model of the GPU 'mi9000'"),
        ("dense,mi300x,tgi,8,1024,256,8", "no model of 'tgi'"),
        ("absent,mi300x,vllm,8,1024,256,8", "absent"),
        ("dense,mi300x,vllm,3,1024,256,8", "tp 3 does not divide"),
        ("dense,mi300x,vllm,8,1024,256,0", "concurrency is '0'"),
        ("dense,mi300x,vllm,8,1024,256", "only 6 values"),
    ],
)
def test_a_bad_row_is_named_with_its_line(line, cause):
    with pytest.raises(InputError, match=f"rows.csv, line 2: .*{cause}"):
        estimated(f"{HEADER}\n{line}\n")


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
