"""What a session says when its time did not suffice for every phase."""

from support.paths import TESTS

from rocmtune.core.session import store
from rocmtune.core.tuning.optimize import wording

SAMPLE = TESTS.parent / "sample_sessions/qwen3-moe-vllm-optimize-nvidia-h200"


def test_beside_a_proven_gain_only_the_phase_that_was_skipped_is_said_to_lack_time():
    session = store.load(SAMPLE)
    assert wording.verdict_of(session)
    assert wording.shortage_text(session).endswith("too short for the profile phase")
    session.phases["profile"].was_short_of_time = False
    assert wording.shortage_text(session) is None
