"""The web page, the summary, comparisons and Optuna's storage."""

import re

import pytest
from support.sessions import new_session

from rocmtune.core.reports import export_formats
from rocmtune.core.session import store
from rocmtune.core.tuning.modes import view_of
from rocmtune.sample_sessions import recorded_sessions


@pytest.mark.parametrize("folder", recorded_sessions(), ids=lambda folder: folder.name)
def test_a_samples_page_stands_alone_and_names_its_hardware(folder):
    session = store.load(folder)
    page = export_formats.text_of(session, "html")
    assert session.run.environment.name in page
    assert "<h2>How to apply</h2>" in page
    assert set(re.findall(r'(?:src|href)="([^;"]*)', page)) == {"data:image/svg+xml"}


def test_the_end_is_foreseen_from_the_pace_and_the_budget(tmp_path):
    session = new_session(tmp_path, [(n, 8, 8) for n in (1, 2, 3, 4)], trials=8).session
    session.targets[1].state, session.run.elapsed_s = "done", 100
    view = view_of(session)
    assert view.left_s() is None
    session.engine_pid = 1
    assert view.left_s() == 300
    session.run.settings = session.settings.model_copy(update={"time_s": 160})
    assert view.left_s() == 60
