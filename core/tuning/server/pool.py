"""Leases a session's GPUs and launches servers on them, for a search and for every phase."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from rocmtune.core.serving.live_channel import Channel
from rocmtune.core.serving.process import free_ports
from rocmtune.core.session import points
from rocmtune.core.session.records import Device, Params
from rocmtune.core.session.store import Writer
from rocmtune.core.tuning.interference import InterferenceMonitor
from rocmtune.core.tuning.server.lifecycle import Server
from rocmtune.core.workers.executor import Devices, GpuLocks
from rocmtune.core.workers.process import JobProcess

_FIND_PROCESSES_EVERY_S = 0.5


class ServerPool:
    """A pool holds a session's GPUs, and the servers that are running on them.

    A search and the phases of `optimize` both call `lease` until it succeeds, and then `launch`.
    The GPUs stay locked against other sessions from one launch to the next, until `release`.
    """

    def __init__(self, writer: Writer, devices: Devices, interference: InterferenceMonitor) -> None:
        self._writer, self._interference = writer, interference
        self.devices = devices
        self._locks = GpuLocks()
        self._servers: dict[Server, Devices] = {}
        self._pids: set[int] = set()
        self._pids_found_at = time.monotonic()

    @property
    def clients(self) -> list[JobProcess]:
        """Returns the processes that send requests to the running servers."""
        return [server.client for server in self._servers if server.client]

    @property
    def pids(self) -> set[int]:
        """Returns the processes of the latest servers, whose load on a GPU is not foreign."""
        if self._servers and time.monotonic() - self._pids_found_at > _FIND_PROCESSES_EVERY_S:
            self._pids = {pid for server in self._servers for pid in server.process.pids()}
            self._pids_found_at = time.monotonic()
        return self._pids

    def unused_group(self, count: int) -> Devices | None:
        """Returns the first `count` GPUs on which no server runs, or None if there is no room.

        Groups are aligned, which keeps a server's GPUs on one socket wherever that is possible.
        """
        used = {device for devices in self._servers.values() for device in devices}
        groups = (self.devices[at : at + count] for at in range(0, len(self.devices), count))
        return next((g for g in groups if len(g) == count and used.isdisjoint(g)), None)

    def lease(self, devices: Devices, on_refusal: Callable[[Device], None]) -> bool:
        """Tries to lock these GPUs, and returns whether a server may start on them now.

        It may not while foreign load is waited out, or while another session holds one of them.
        `on_refusal` is called with such a GPU.
        """
        for device in devices:
            if not self._locks.take(device):
                # Or two sessions could each hold what the other waits for.
                if not self._servers:
                    self.release()
                on_refusal(device)
                return False
        return all(map(self._interference.is_quiet, devices))

    @contextlib.contextmanager
    def launch(
        self,
        params: Params,
        devices: Devices,
        log: Path,
        *,
        with_a_channel: bool = False,
        instruments: Params | None = None,
    ) -> Iterator[Server]:
        """Starts a server on leased GPUs, and kills whatever is left of it when the block ends."""
        ports = free_ports(2, {port for server in self._servers for port in server.ports})
        with contextlib.ExitStack() as cleanup:
            self._interference.note_start(devices)
            cleanup.callback(self._interference.note_end, devices, [])
            target = self._writer.session.server_target
            assert target is not None
            channel = Channel(points.server_of(target).framework) if with_a_channel else None
            if channel:
                cleanup.callback(channel.close)
            server = Server(self._writer, params, devices, log, ports, channel, instruments)
            self._servers[server] = devices
            cleanup.callback(self._servers.pop, server)
            cleanup.callback(server.close)
            yield server

    def release(self) -> None:
        """Lets other sessions have the GPUs."""
        self._locks.close()
