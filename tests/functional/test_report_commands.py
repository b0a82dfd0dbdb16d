"""The web page, the summary, comparisons and Optuna's storage, as the commands write them."""

from dataclasses import replace
from pathlib import Path

import optuna
import pytest
from support.commands import rows_of
from support.sessions import add_trial, add_verdict, new_session

from rocmtune.core.reports import export_formats


def tuned(folder, baseline_us=12, outcome="faster"):
    writer = new_session(folder, [(4, 32, 64), (8, 32, 64)], trials=4)
    add_trial(writer, baseline_us, baseline_us, is_baseline=True)
    add_verdict(writer, add_trial(writer, 10, 10, error=0.001), outcome, baseline_us / 10)
    add_trial(writer, 30, pruned=True)
    add_trial(writer, state="failed", failure_kind="crash", failure="boom")
    return writer


@pytest.mark.parametrize(("outcome", "advice"), [("faster", "best.csv"), ("tie", "nothing to")])
def test_only_a_confirmed_gain_comes_with_a_way_to_apply_it(cli, outcome, advice):
    tuned(cli.session, outcome=outcome).close()
    cli("report", cli.session)
    for name in ("report.html", "report.md"):
        text = Path(name).read_text()
        assert "not final" in text
        findings = {"faster": "1.200x faster", "tie": "baseline kept (best rival 1.200x)"}
        assert findings[outcome] in text
        assert advice in text.partition("How to apply")[2]


def test_a_users_text_stays_text(cli):
    writer = tuned(cli.session)
    hostile = "<script>x</script> ![a](http://b) | `c`"
    writer.session.run.inputs, writer.session.targets[1].name = [hostile], hostile
    writer.save(writer.session.run, writer.session.targets[1])
    page = export_formats.text_of(writer.session, "html")
    assert "<script" not in page
    assert "<td>&lt;script&gt;x&lt;/script&gt; ![a](http://b) | `c`</td>" in page


def test_optuna_opens_the_export_and_an_earlier_one_is_kept(cli):
    tuned(cli.session).close()
    Path("study.db").write_text("notes")
    cli("export", cli.session, "--format", "optuna", "-o", "study.db")
    study = optuna.load_study(study_name=None, storage="sqlite:///study.db")
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "PRUNED", "FAIL"]
    assert (study.best_value, study.best_params) == (10, {"block_m": 16})
    assert Path("study.db.1.bak").read_text() == "notes"


def test_a_comparison_gives_ratios_and_what_differs_but_no_verdict(cli):
    tuned(Path("a"), baseline_us=24).close()
    writer = tuned(Path("b"), outcome="tie")
    run = writer.session.run
    run.environment = replace(run.environment, toolchain={"hip": "7.2"})
    writer.save(run)
    writer.close()
    row = rows_of(cli("compare", "a", "b", "--csv").stdout)[0]
    assert (float(row["baseline_gain"]), float(row["best_gain"])) == (2, pytest.approx(10 / 12))
    text = cli("compare", "a", "b").stdout
    assert "7.2" in text
    assert "not a verdict" in text
