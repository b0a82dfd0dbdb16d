"""What a session says when its time did not suffice for every phase."""

from support.paths import TESTS

from rocmtune.core.session import store
from rocmtune.core.tuning.optimize import bundle, wording
from rocmtune.core.tuning.optimize.view import OptimizeView

SAMPLE = TESTS.parent / "sample_sessions/qwen3-moe-vllm-optimize-nvidia-h200"


def test_beside_a_proven_gain_only_the_phase_that_was_skipped_is_said_to_lack_time():
    session = store.load(SAMPLE)
    assert wording.verdict_of(session)
    assert wording.shortage_text(session).endswith("too short for the profile phase")
    session.phases["profile"].was_short_of_time = False
    assert wording.shortage_text(session) is None


def test_a_brief_search_that_found_nothing_is_said_to_lack_time_and_a_long_one_is_not():
    session = store.load(SAMPLE)
    session.changes.clear()
    session.phases["profile"].was_short_of_time = False
    session.phases["settings"].was_short_of_time = True
    assert wording.shortage_text(session).endswith("too short for the settings phase")
    session.run.settings = session.settings.overridden({"time_s": 8 * 3600})
    assert wording.shortage_text(session) is None


def test_the_status_and_the_bundle_say_that_the_weights_were_random(tmp_path):
    session = store.load(SAMPLE)
    bundle.write(session, tmp_path / "bundle")
    assert "Weights: random" in (tmp_path / "bundle/README.md").read_text()
    assert "weights: random" in OptimizeView(session).status_text()
