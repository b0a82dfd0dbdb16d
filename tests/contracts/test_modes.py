"""What the engine, the commands and the console rely on in every mode."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from support.servers import launch_of, server_session
from support.sessions import CPU, add_trial, add_verdict, new_session

from rocmtune.core.client.commands import Extend
from rocmtune.core.engine import resume
from rocmtune.core.errors import InputError
from rocmtune.core.reports import comparison, export_formats
from rocmtune.core.session import store
from rocmtune.core.session.optimization import PHASES, Phase
from rocmtune.core.session.records import Trial
from rocmtune.core.tuning.interference import InterferenceMonitor
from rocmtune.core.tuning.kernels.mode import KernelMode
from rocmtune.core.tuning.kernels.view import KernelView
from rocmtune.core.tuning.mode import RunContext, Runner
from rocmtune.core.tuning.modes import MODES, mode_of, view_of
from rocmtune.core.tuning.output_format import csv_format

SERVER = {
    "server": {"command": "vllm serve model"},
    "load": {"concurrency": [4]},
    "space": {"--max-num-seqs": [64, 128]},
}


class Kernels:
    parameter = "blocks"

    def begin(self, folder):
        return new_session(folder)

    def measure(self, writer):
        add_trial(writer, precise=12, is_baseline=True)
        add_verdict(writer, add_trial(writer, precise=10), "faster")


class Server:
    parameter = "max_num_seqs"

    def begin(self, folder):
        return server_session(folder, SERVER)

    def measure(self, writer):
        baseline = writer.session.trials[1]
        rival = Trial(target_id=1, provider="vllm", params={"--max-num-seqs": 64})
        for trial, tok_s in ((baseline, 100.0), (rival, 150.0)):
            metrics = {"tok_s_per_gpu": tok_s, "tok_s_per_user": tok_s / 4}
            trial.state, trial.results = "complete", {"coarse": metrics}
            writer.save(trial)
            writer.save(launch_of(trial.id, {4: metrics}, "coarse"))


class Optimize(Server):
    def begin(self, folder):
        writer = super().begin(folder)
        writer.save(*(Phase(name=name) for name in PHASES))
        return writer


EXAMPLES = {"kernels": Kernels(), "server": Server(), "optimize": Optimize()}


@pytest.fixture(params=MODES, ids=lambda mode: mode.name)
def mode(request):
    return request.param


@pytest.fixture
def fresh(mode, tmp_path):
    """A writer on a session of the mode, in which nothing is measured yet."""
    writer = EXAMPLES[mode.name].begin(tmp_path / "session")
    yield writer
    writer.close()


@pytest.fixture
def measured(mode, fresh):
    EXAMPLES[mode.name].measure(fresh)
    return fresh


def all_that_is_shown(view):
    target = view.session.targets[1]
    return [
        *(view.subject(), view.outcome(), view.activity(), view.clock_text(), view.progress()),
        *(view.headline(), view.status_text(), view.status_json(), view.sections(), view.news()),
        view.scatter(view.leaderboards.of(target)),
    ]


def test_a_session_has_one_mode_which_its_store_tells(mode, fresh):
    session = store.load(fresh.session.folder)
    assert [each for each in MODES if each.owns(session)] == [mode_of(session)] == [mode]


def test_a_kept_view_shows_what_a_new_one_does(mode, fresh):
    session = store.load(fresh.session.folder)
    kept = view_of(session)
    before = all_that_is_shown(kept)
    EXAMPLES[mode.name].measure(fresh)
    store.refresh(session)
    assert all_that_is_shown(kept) == all_that_is_shown(view_of(session)) != before


def test_status_report_and_headline_give_one_outcome(measured):
    view = view_of(measured.session)
    outcome = view.outcome()
    assert outcome and view.headline().outcome == outcome and outcome in view.status_text()
    summary = export_formats.text_of(measured.session, "markdown").replace("\\", "")
    assert outcome in summary and view.subject() in summary and "this is not final" in summary


def test_status_json_has_the_same_keys_in_every_mode(measured, tmp_path):
    status = json.loads(json.dumps(view_of(measured.session).status_json()))
    assert list(status) == list(view_of(new_session(tmp_path / "other").session).status_json())


def test_every_table_is_rectangular_and_no_figure_is_in_the_summary(measured):
    for section in view_of(measured.session).sections():
        if isinstance(section.content, list):
            assert len({len(row) for row in section.content}) == 1
        elif not isinstance(section.content, str):
            assert not section.is_in_the_summary


def test_a_format_is_either_printed_or_written_and_is_listed_in_the_help(mode):
    formats = mode.output_formats()
    assert len({each.name for each in formats}) == len(formats)
    for each in formats:
        assert (each.text is None) != (each.write is None)
        assert each.kind.fits(Path(each.file_name))
        assert each.name in export_formats.format_names()


def test_an_offered_text_is_written_and_any_other_is_refused(mode, measured):
    session, offered = measured.session, mode.offered_formats(measured.session)
    assert set(offered) <= {each.name for each in mode.output_formats()}
    for each in (each for other in MODES for each in other.output_formats() if each.text):
        path, trial_id = Path(each.file_name), 1 if each.takes_a_trial else None
        if each.name in offered:
            export_formats.write(session, each.name, path, trial_id)
            text = export_formats.text_of(session, each.name, trial_id)
            assert text and path.read_bytes().decode() == text
        else:
            with pytest.raises(InputError, match=f"has no {each.name}; it has {offered[0]}"):
                export_formats.text_of(session, each.name)


@pytest.mark.parametrize("other_mode", MODES, ids=lambda mode: mode.name)
def test_sessions_mix_and_compare_only_if_they_tune_the_same(mode, measured, other_mode, tmp_path):
    session, example = measured.session, EXAMPLES[other_mode.name]
    other = example.begin(tmp_path / "other")
    example.measure(other)
    request, revision = Extend(targets=list(other.session.targets.values())), session.revision
    if mode.tunes == other_mode.tunes:
        resume.check_request(session, request, session.settings)
        assert "~1.000x tuned" in comparison.compare(session, other.session).headline[1]
    else:
        with pytest.raises(InputError, match=f"tunes {mode.tunes};"):
            resume.check_request(session, request, session.settings)
        with pytest.raises(InputError, match="one session is of a server"):
            comparison.compare(session, other.session)
    assert session.revision == revision


def test_the_same_request_adds_nothing_and_more_time_reopens_the_search(mode, measured):
    session, target = measured.session, measured.session.targets[1]
    assert set(mode.search_bounds) <= set(session.settings.model_dump())
    target.search_ended_by = "time"
    measured.save(target)
    resume.extend(measured, Extend(targets=[replace(target, id=0)]))
    assert list(session.targets.values()) == [target] and target.search_ended_by == "time"
    resume.extend(measured, Extend(overrides={"time_s": 600}))
    assert target.search_ended_by is None and store.load(session.folder).settings.time_s == 600


def test_a_rule_can_name_values_that_no_trial_has_had(mode, fresh):
    assert len(set(mode.possible_values(fresh.session, EXAMPLES[mode.name].parameter))) > 1
    assert mode.possible_values(fresh.session, "no_such_parameter") == []


def test_a_new_runner_has_work_and_closes_without_having_run(mode, fresh):
    interference = InterferenceMonitor(fresh, CPU.devices, is_watched=False)
    runner = mode.make_runner(RunContext(fresh, CPU, interference, {}))
    try:
        assert all(hasattr(runner, name) for name in vars(Runner) if not name.startswith("_"))
        runner.reconsider()
        assert runner.has_work and runner.children == []
    finally:
        runner.close()


def test_the_table_of_modes_imports_no_runner():
    program = "import sys, rocmtune.core.tuning.modes; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "rocmtune.core.tuning.server.mode" in imported
    heavy = (".scheduler", ".bundle", "optuna", "torch", "matplotlib")
    assert [name for name in imported if name.endswith(heavy)] == []


@pytest.mark.parametrize("module", ["rocmtune.cli.main", "rocmtune.core.engine.__main__"])
def test_a_command_and_an_engine_start_without_the_slow_libraries(module):
    program = f"import sys, {module}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert module in imported
    assert {"scipy", "optuna", "torch", "matplotlib"}.isdisjoint(imported)


def test_a_mode_from_outside_the_tree_gets_its_headline_report_and_export(tmp_path):
    class CountingView(KernelView):
        def subject(self):
            return f"{len(self.session.targets)} counted"

    class CountingMode(KernelMode):
        name = "counting"

        def owns(self, session):
            return session.run.inputs == ["shapes.csv"]

        def view(self, session):
            return CountingView(session)

        def output_formats(self):
            return [csv_format("count", lambda session: f"{len(session.targets)}\n")]

        def offered_formats(self, session):
            return ["count"]

    session = new_session(tmp_path / "session").session
    MODES.insert(0, CountingMode())
    try:
        assert view_of(session).headline().subject == "1 counted"
        assert "rocmtune: 1 counted" in export_formats.text_of(session, "markdown")
        assert "count" in export_formats.format_names()
        export_formats.write(session, "count", tmp_path / "count.csv")
        assert (tmp_path / "count.csv").read_text() == "1\n"
    finally:
        del MODES[0]
