"""`plan` and `estimate`, from the command line and in the console."""

from pathlib import Path

import pytest
from support.commands import rows_of
from support.estimates import DENSE, HEADER, HUGE, SPARSE, folder_of, request_of

from rocmtune.core.errors import InputError
from rocmtune.core.estimate import results_table
from rocmtune.core.planning import exports
from rocmtune.core.planning.plan import plan
from rocmtune.core.serving import layout_flags
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.serving.run_config import describe


def estimated(text):
    folder_of(DENSE), folder_of(HUGE, "huge")
    Path("rows.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    table, warnings = results_table.estimated_table(
        Path("rows.csv"), Path("models"), "hybrid", None
    )
    return rows_of(table), warnings


@pytest.mark.parametrize("framework", ["vllm", "sglang", "atom"])
def test_each_command_says_the_layout_that_was_estimated(framework):
    forecast = plan(request_of(SPARSE, 4, framework=framework))
    single = [option for option in forecast.options if option.params]
    assert {"ep", "pp=2", "dp=2"} <= {word for option in single for word in option.name.split()}
    for option in single:
        text = option.script[-1].removesuffix(' "$@"')
        command = ServerCommand(describe(None, {"server": {"command": text}}).run)
        assert layout_flags.layout_of(command, {}).name == option.name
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
