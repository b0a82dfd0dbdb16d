"""How two sessions' pools share GPUs."""

from unittest import mock

from rocmtune.core.session import places
from rocmtune.core.session.records import Device
from rocmtune.core.tuning.server.pool import ServerPool

GPUS = tuple(Device(index, uuid=f"gpu{index}") for index in range(2))


def test_a_session_that_waits_for_a_gpu_holds_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(places, "runtime_folder", lambda: tmp_path)
    quiet = mock.Mock(is_quiet=lambda device: True)
    first, second = (ServerPool(None, GPUS, quiet) for _ in range(2))
    refused = []
    assert first.lease(GPUS[1:], refused.append)
    assert not second.lease(GPUS, refused.append) and refused == [GPUS[1]]
    assert first.lease(GPUS, refused.append)
    first.release()
    assert second.lease(GPUS, refused.append) and refused == [GPUS[1]]
    second.release()
