"""`plan` and `estimate`, from the command line and in the console."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from support.commands import rows_of
from support.estimates import DENSE, DRAFTING, HEADER, HUGE, SPARSE, folder_of, request_of

from rocmtune.core.errors import InputError
from rocmtune.core.estimate import results_table
from rocmtune.core.estimate.deployment import Demand
from rocmtune.core.planning import exports, options, wording
from rocmtune.core.planning.plan import plan
from rocmtune.core.serving import layout_flags
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.run_config import describe
from rocmtune.core.session.forecast import Forecast, PlanOption
from rocmtune.core.session.records import LoadResult


def estimated(text):
    folder_of(DENSE), folder_of(HUGE, "huge")
    Path("rows.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    table, warnings = results_table.estimated_table(
        Path("rows.csv"), Path("models"), "hybrid", None
    )
    return rows_of(table), warnings


@pytest.mark.parametrize("framework", ["vllm", "sglang", "atom"])
def test_each_command_says_the_layout_that_was_estimated(framework):
    forecast = plan(request_of(DRAFTING, 4, framework=framework))
    single = [option for option in forecast.options if option.params]
    words = {word for option in single for word in option.name.split()}
    assert {"ep", "pp=2", "dp-attention=4", "x"} <= words and any("drafts" in w for w in words)
    for option in single:
        line = next(line for line in option.script if '"$@"' in line)
        text = line.partition(' "$@"')[0]
        command = ServerCommand(describe(None, {"server": {"command": text}}).run)
        layout = replace(layout_flags.layout_of(command, {}), servers=option.servers)
        assert (layout.name, layout.gpus) == (option.name, option.gpus)
        assert command.gpus_needed({}) * option.servers == option.gpus
    for option in (each for each in forecast.options if each.name.startswith("prefill")):
        masks = re.findall(r"VISIBLE_DEVICES=(\S+)", "\n".join(option.script))
        assert sorted(",".join(masks).split(",")) == list("0123")[: option.gpus]


@pytest.mark.parametrize("framework", ["vllm", "sglang", "atom"])
def test_a_model_with_experts_is_offered_independent_servers(framework):
    eight, one = (
        {option.name: option for option in plan(request_of(SPARSE, n, framework=framework)).options}
        for n in (8, 1)
    )
    [copies] = [option for name, option in eight.items() if name.startswith("8 x tp=1")]
    [alone] = one.values()
    assert copies.results[0].metrics["output_tok_s"] == pytest.approx(
        8 * alone.results[0].metrics["output_tok_s"]
    )
    assert options.is_validated(copies)


@pytest.mark.parametrize(("lead", "first"), [(1.2, "tp=8"), (1.3, "tp=8 ep")])
def test_an_unvalidated_layout_is_recommended_only_for_a_lead_beyond_its_band(lead, first):
    def option(name, rate, unvalidated):
        results = [LoadResult(8, {"tok_s_per_gpu": rate, "output_tok_s": 8 * rate})]
        band = {"output_tok_s": (0.8, 1.2)}
        return PlanOption(name=name, gpus=8, results=results, band=band, unvalidated=unvalidated)

    forecast = Forecast(subject="")
    both = [option("tp=8 ep", 100 * lead, ["ep"]), option("tp=8", 100, ["bf16 weights"])]
    forecast.options = options.ranked(forecast, both)
    best = forecast.options[0]
    assert best.name == first and all(each.is_worth_a_launch for each in both)
    text = " ".join(wording.details(forecast, best, options.best_point(forecast, best)))
    assert ("recommended over tp=8 ep" in text) == (first == "tp=8")


def test_a_models_own_code_is_trusted_only_if_it_has_some_and_that_is_called_out():
    plain = exports.script_of(plan(request_of(DENSE, 2)))
    request = request_of(DENSE | {"auto_map": {"AutoConfig": "own.Config"}}, 2)
    forecast = plan(request)
    assert "trust-remote-code" not in plain and "RUNS THE PYTHON" in exports.script_of(forecast)
    lines = [line for each in forecast.options for line in each.script if '"$@"' in line]
    assert lines and all("--trust-remote-code" in line for line in lines)
    exports.write_run_file(request, forecast, Path("run.toml"))
    assert "--trust-remote-code" in Path("run.toml").read_text()


def test_a_context_that_the_cache_cannot_hold_once_is_shortened():
    long = DENSE | {"max_position_embeddings": 1 << 18}
    [alone] = plan(request_of(long, 1)).options
    held = alone.results[0].metrics["kv_cache_requests"] * (2048 + 256)
    assert held / 2 < alone.params["--max-model-len"] < held
    wide = next(each for each in plan(request_of(long)).options if each.name.startswith("tp=8"))
    assert "--max-model-len" not in wide.params


def test_drafts_need_something_that_drafts():
    with pytest.raises(InputError, match="no layers that draft tokens"):
        plan(request_of(gpus=1, draft_tokens=[2]))
    head = folder_of(DENSE | {"num_hidden_layers": 1}, "head")
    [only] = plan(request_of(gpus=1, draft_tokens=[2], draft_model=head)).options
    assert f'"model":"{Path(head).absolute()}","num_speculative_tokens":2' in only.script[0]
    with pytest.raises(InputError, match="is a whole model"):
        plan(request_of(gpus=1, draft_model=folder_of(DENSE, "small")))
    assert "could not be read" in " ".join(plan(request_of(gpus=1, draft_model="./absent")).notes)


def test_a_run_file_holds_the_chosen_option_and_names_the_leaders_that_it_leaves_out():
    request = request_of(DRAFTING, 4)
    forecast = plan(request)
    named = 0
    for number, option in enumerate(forecast.options, start=1):
        if not (option.is_worth_a_launch and option.params):
            continue
        notes = " ".join(exports.write_run_file(request, forecast, Path("run.toml"), number))
        run = describe(Path("run.toml"), {}).run
        command = ServerCommand(run)
        for name, value in command.changes(option.params).items():
            assert value in run.space[name]
        assert f"option {number}," not in notes
        named += notes.count("leaves out option")
    assert named


def test_requests_that_the_context_cannot_hold_are_refused():
    short = DENSE | {"max_position_embeddings": 2048}
    with pytest.raises(InputError, match=r"2304 tokens.*holds 2048"):
        plan(request_of(short, 2))
    assert plan(request_of(short | {"rope_scaling": {"factor": 4}}, 2)).options[0].results


def test_reused_prefixes_put_replicas_behind_a_router_and_reach_the_run_file():
    request = request_of(gpus=2, demand=Demand(2000, 256, 1, prefix_hit_rate=0.75))
    forecast = plan(request)
    assert any(option.name.startswith("2 x tp=1") for option in forecast.options)
    exports.write_run_file(request, forecast, Path("run.toml"))
    shape = describe(Path("run.toml"), {}).run.traffic.shape
    assert (shape.input_tokens, shape.prefix_hit_rate) == pytest.approx((2000, 0.75), rel=0.01)


def test_of_several_servers_a_run_file_tunes_one():
    request = request_of(SPARSE | {"num_hidden_layers": 8}, 16)
    forecast = plan(request)
    servers = forecast.options[0].servers
    notes = exports.write_run_file(request, forecast, Path("run.toml"))
    assert servers > 1 and f"one of the {servers} servers" in notes[-1]
    assert len(describe(Path("run.toml"), {}).gpus) == 16 // servers


def test_a_row_gives_its_depth_and_its_acceptance():
    row = "dense,mi300x,vllm,2,1024,256,8"
    cells = [",", "0,", "3,", "3,65%", "3,0.9", "3,0"]
    rows, _ = estimated(
        "\n".join([f"{HEADER},draft_tokens,acceptance", *(f"{row},{c}" for c in cells)])
    )
    empty, none, usual, same, high, useless = (float(each["est_tpot_ms"]) for each in rows)
    assert high < usual < none == empty < useless and same == pytest.approx(usual, rel=0.01)
    assert "assumed that 65%" in rows[2]["est_note"] and "as you gave" in rows[3]["est_note"]
    assert "none was measured" in rows[0]["est_origin"] and not rows[0]["est_note"]
    assert float(rows[2]["est_tpot_ms_high"]) > useless > float(rows[3]["est_tpot_ms_high"])
    for bad, cause in (("2.5,", "whole number"), ("99,", "at most 16"), ("3,65", "at most 1")):
        with pytest.raises(InputError, match=f"line 2: .*{cause}"):
            estimated(f"{HEADER},draft_tokens,acceptance\n{row},{bad}\n")


def test_a_script_says_what_is_wrong_with_its_plan():
    short = DENSE | {"max_position_embeddings": 2048}
    demand = Demand(1024, 256, 1, longest_request_tokens=4000)
    forecast = plan(request_of(short, 2, demand=demand, limits_ms={"tpot_mean_ms": 1}))
    text = exports.script_of(forecast)
    assert "MISSES THE LIMITS" in text and "context is 2048 tokens" in text


def test_no_load_is_offered_at_which_streams_only_queue():
    [alone] = plan(request_of(gpus=1)).options
    assert alone.results[-1].load == int(alone.results[-1].metrics["kv_cache_requests"])


def test_what_cannot_fit_is_listed_with_its_cause_and_has_no_script():
    forecast = plan(request_of(HUGE, 4))
    assert forecast.options[0].results and "does not fit" in forecast.options[-1].refusal
    with pytest.raises(InputError, match="has no command: it does not fit"):
        exports.script_of(forecast, len(forecast.options))
    with pytest.raises(InputError, match=r"no layout can be estimated.*does not fit"):
        plan(request_of(HUGE, 2))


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


def test_a_run_file_holds_every_rival_that_is_worth_a_launch():
    request = request_of(gpus=8)
    forecast = plan(request)
    alike = [each for each in forecast.options if each.params and each.servers == 1]
    alike[options.MOST_WORTH_A_LAUNCH].is_worth_a_launch = True
    number = forecast.options.index(alike[options.MOST_WORTH_A_LAUNCH]) + 1
    notes = exports.write_run_file(request, forecast, Path("run.toml"))
    assert not any(f"leaves out option {number}," in note for note in notes)
