"""What the same `verify` command does to a session that has ended."""

import pytest
from support.servers import faulty_run

from rocmtune.core.client.new_session import TuneRequest
from rocmtune.core.session.optimization import VERIFYING
from rocmtune.core.session.store import Writer
from rocmtune.core.tuning.optimize.start import prepare_phases
from rocmtune.core.tuning.server.start import read_server_request


@pytest.mark.parametrize(
    ("was_short", "time_s", "starts_afresh"),
    [(True, 1200, False), (True, 600, False), (False, 1200, True)],
)
def test_it_measures_afresh_and_says_so_unless_it_lacked_time(
    tmp_path, was_short, time_s, starts_afresh
):
    def prepared(time_s):
        request = TuneRequest(
            [str(faulty_run())],
            session=tmp_path / "session",
            overrides={"time_s": time_s},
            phases=VERIFYING,
            changes=["A=1"],
        )
        return prepare_phases(request, read_server_request(request))

    writer = Writer(prepared(600).folder)
    for phase in writer.session.phases.values():
        phase.state, phase.was_short_of_time = "done", was_short and phase.name == "verify"
    writer.session.run.ending = "finished"
    writer.save(writer.session.run, *writer.session.phases.values())
    writer.close()
    again = prepared(time_s)
    assert (again.first_command is not None) == starts_afresh
    assert any("measured afresh" in note for note in again.notes) == starts_afresh
