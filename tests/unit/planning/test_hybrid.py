"""Server tuning with the estimator: on its own, and leading real launches."""

from dataclasses import replace

import pytest
from support.estimates import DENSE, DRAFTING, HUGE, folder_of
from support.servers import launch_of, server_session
from support.simulated_server import NODE

from rocmtune.core.planning import options, perfdb_import
from rocmtune.core.planning.modelled_server import ModelledServer
from rocmtune.core.serving import layout_flags
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.tuning.server import forecasts, study
from rocmtune.core.tuning.server.recorder import LaunchRecorder

MI300X = replace(NODE, name="AMD Instinct MI300X")


def hybrid_session(folder, config, environment=MI300X, streams=16, **settings):
    tables = {
        "server": {"command": f"vllm serve {folder_of(config)} -tp 8"},
        "load": {"concurrency": [streams]},
    }
    return server_session(folder, tables, environment, evaluation="hybrid", **settings)


def guide_of(writer):
    return forecasts.guide_of(writer, writer.session.server_target, 8)


def baseline_figures(guide):
    option = next(each for each in guide.forecast.options if each.gpus == 8)
    return options.best_point(guide.forecast, option).metrics


def measure(writer, trial, metrics):
    launch = launch_of(trial.id, {16: metrics}, "coarse")
    LaunchRecorder(writer).finish(writer.session.server_target, launch, [])


def test_the_most_promising_layout_comes_first_and_none_that_cannot_fit_comes_at_all(tmp_path):
    writer = hybrid_session(tmp_path / "s", HUGE, streams=256, strategy="random")
    session, target, guide = writer.session, writer.session.server_target, guide_of(writer)
    command = ServerCommand(target.server)
    for _ in range(30):
        writer.save(study.propose(session, target, 8, guide))
    sizes = [layout_flags.layout_of(command, trial.params).tp for trial in session.trials.values()]
    assert set(sizes) == {4, 8}
    assert sizes[1] == 4 and "the estimator's choice" in session.trials[2].reason


def test_the_forecast_follows_what_has_been_measured(tmp_path):
    writer = hybrid_session(tmp_path / "s", DENSE)
    before = baseline_figures(guide_of(writer))
    slower = {n: before[n] * f for n, f in [("tpot_mean_ms", 1.6), ("output_tok_s", 1 / 1.6)]}
    measure(writer, writer.session.trials[1], before | slower)
    after = baseline_figures(guide_of(writer))
    assert 1.3 < after["tpot_mean_ms"] / before["tpot_mean_ms"] < 1.6
    [row] = perfdb_import.rows_of_session(writer.session)
    assert (row.hardware, row.tpot_mean_ms) == ("mi300x", slower["tpot_mean_ms"])


def test_a_session_that_drafts_records_the_acceptance_that_its_server_counted(tmp_path):
    drafts = """-sc '{"method": "mtp", "num_speculative_tokens": 2}'"""
    tables = {"server": {"command": f"vllm serve {folder_of(DRAFTING)} -tp 8 {drafts}"}}
    writer = server_session(tmp_path / "s", tables | {"load": {"concurrency": [16]}}, MI300X)
    figures = {"tok_s_per_gpu": 9.0, "tok_s_per_user": 9.0, "output_tok_s": 72.0}
    counted = {"draft_acceptance_rate": (0.5 + 0.25) / 2, "prefix_hit_rate": 0.4}
    measure(writer, writer.session.trials[1], figures | counted)
    [seen] = ModelledServer(writer.session, writer.session.server_target).observations()
    assert (seen.case.layout.draft_tokens, seen.case.demand.prefix_hit_rate) == (2, 0.4)
    assert seen.case.demand.draft_chance == pytest.approx(0.5, abs=1e-4)


def test_once_a_layout_that_should_not_fit_has_run_nothing_is_discarded(tmp_path):
    writer = hybrid_session(tmp_path / "s", HUGE | {"num_hidden_layers": 400})
    figures = {"tok_s_per_gpu": 9.0, "tok_s_per_user": 9.0, "output_tok_s": 72.0}
    measure(writer, writer.session.trials[1], figures)
    guide = guide_of(writer)
    assert guide.allows({"--tensor-parallel-size": 1})
    assert any("check --weights" in note for note in guide.forecast.notes)
