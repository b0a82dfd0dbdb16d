"""The typed facts of phases, over the JSON that sessions store."""

from pathlib import Path

import pytest

from rocmtune.core.session.optimization import Phase
from rocmtune.core.session.state import Session
from rocmtune.core.tuning.optimize import facts

STORED = {
    facts.SettingsFacts: {"load": 4.0, "loads": [2.0, 4.0], "gain": None},
    facts.ProfileFacts: {"capture_folder": "c", "problem": None, "inputs": ["traces/a.json"]},
    facts.KernelsFacts: {"variables": {"A": 1, "B": "1", "C": True}, "has_proposed": True},
    facts.VerifyFacts: {"holds_for": {"torch": "2.9"}, "groups": [[1, 2], [3]]},
    facts.BundleFacts: {"output": "/out"},
}


@pytest.mark.parametrize("model", STORED)
def test_facts_are_stored_again_as_they_were_read_with_no_default_added(model):
    session = Session(Path())
    assert model.of(session).as_stored() == {}
    session.absorb(Phase(id=1, name=model.PHASE, facts=STORED[model]))
    assert repr(model.of(session).as_stored()) == repr(STORED[model])


def test_adding_and_removing_facts_leaves_the_others():
    phase = Phase(name="settings", facts={"chooses_evaluation": True})
    facts.SettingsFacts(gain=None).add_to(phase)
    assert phase.facts == {"chooses_evaluation": True, "gain": None}
    facts.SettingsFacts(chooses_evaluation=True).remove_from(phase)
    assert phase.facts == {"gain": None}
