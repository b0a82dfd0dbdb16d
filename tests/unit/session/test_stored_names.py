"""Names that users' stored data depends on. The expected values are those of released versions."""

import contextlib
import dataclasses
from pathlib import Path

import pytest
from click.testing import CliRunner

from rocmtune.cli.main import rocmtune
from rocmtune.core.estimate.database import KernelRow, ServingRow
from rocmtune.core.session import database, places
from rocmtune.core.session.records import Record

COLUMNS = {
    "run": "inputs settings created_by created_at environment roof paused ending failure "
    "refusal elapsed_s",
    "target": "paused pruned pinned family spec name source objective maximize device_count "
    "state failure spent_s search_ended_by cost profiled_us recoverable_us server "
    "importance",
    "trial": "paused pruned pinned target_id provider params is_baseline state "
    "failure_kind failure error results origin bundle executions disturbed "
    "times_disturbed reason by_operator answers trimmed_from trimmed_to retries "
    "is_gated accuracy",
    "measurement": "trial_id stage load repeat metrics samples conditions devices disturbance "
    "origin taken_at requests",
    "verdict": "trial_id outcome speedup speedup_low speedup_high value baseline_value pairs "
    "repeat alpha metric load baseline_load note metrics baseline_metrics accuracy",
    "rule": "conditions target_id pruned",
    "action": "verb subject_kind subject_id before undone taken_at",
    "event": "text level taken_at",
    "profile": "source roof total_us steps min_share rows notes",
    "reading": "device name source metrics other_processes disturbance taken_at",
    "launch": "trial_id stage repeat rival_id state activity command gpus version start_s "
    "wall_s results cut cause failure memory_returned log_tail started_at answers score "
    "host_id has_plug_in live_settings",
    "discovery": "target_id consumer spec listed facts is_tuned note",
    "forecast": "subject objective limits_ms is_open_loop options notes",
    "phase": "name state budget_s spent_s note attempt is_skipped_by_operator "
    "was_short_of_time facts verdict activity",
    "change": "name source params files signs projected state reason answers use verdict accuracy",
    "checklaunch": "attempt stage change_ids repeat gpus version results answers signs_seen "
    "failure wall_s ended_at cause score",
}
RUN_FILE = """format = 1
[server]
command = "vllm serve org/model -tp 2"
gpus = 2
[load]
input_tokens = 1024
output_tokens = 256
concurrency = [4, 16]
"""


def fields_of(kind):
    return {field.name for field in dataclasses.fields(kind)}


def stored_kinds(base=Record):
    for kind in base.__subclasses__():
        yield from stored_kinds(kind) if kind.__subclasses__() else [kind]


def test_each_record_keeps_its_table_and_its_columns():
    found = {kind.TABLE: fields_of(kind) for kind in stored_kinds()}
    assert found == {table: {"id", *names.split()} for table, names in COLUMNS.items()}


def test_a_new_store_has_those_tables_and_columns():
    query = "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c"
    with contextlib.closing(database.create(Path("new.db"))) as connection:
        found = set(connection.execute(query))
    assert found == {
        (table, name)
        for table, names in COLUMNS.items()
        for name in ("id", "revision", *names.split())
    }


@pytest.mark.parametrize(
    ("kind", "table", "names"),
    [
        (KernelRow, "kernelrow", "family dtype variant sizes time_us"),
        (
            ServingRow,
            "servingrow",
            "model_config weights layout demand output_tok_s tpot_mean_ms ttft_mean_ms",
        ),
    ],
)
def test_the_performance_database_keeps_its_tables_and_columns(kind, table, names):
    shared = {"hardware", "stack", "software", "source", "taken_at"}
    assert (kind.TABLE, fields_of(kind)) == (table, shared | set(names.split()))


class FolderChosenError(Exception):
    """Ends a command before it starts an engine."""


@pytest.mark.parametrize(
    ("command", "folder"),
    [
        ("tune shapes.csv --device cpu", "shapes-9c5f1fa3"),
        ("tune shapes.csv --device cpu --cache warm", "shapes-13fe70cd"),
        ("tune shapes.csv --device 0 --stack builtin", "shapes-54ca545e"),
        ("tune shapes.csv --stack vllm", "shapes-c9c3e768"),
        ("tune run.toml", "vllm-model-1024-256-e94aeefa"),
        ("tune run.toml --device cpu", "vllm-model-1024-256-3a555fe0"),
        ("optimize run.toml", "vllm-model-1024-256-8fa14386"),
        ("profile run.toml", "vllm-model-1024-256-67c2952f"),
        ("verify run.toml --change A=1", "vllm-model-1024-256-eeeb3d5e"),
    ],
)
def test_the_same_command_finds_the_folder_that_an_earlier_release_made(
    monkeypatch, command, folder
):
    Path("shapes.csv").write_text("M,N,K\n4,32,64\n16,32,64\n")
    Path("run.toml").write_text(RUN_FILE)
    choose = places.default_session_folder

    def choose_and_stop(*arguments):
        raise FolderChosenError(choose(*arguments))

    monkeypatch.setattr(places, "default_session_folder", choose_and_stop)
    with pytest.raises(FolderChosenError) as chosen:
        CliRunner().invoke(rocmtune, command.split(), catch_exceptions=False)
    assert chosen.value.args[0] == places.data_folder() / "sessions" / folder
