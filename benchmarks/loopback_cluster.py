"""A real Ray cluster of several nodes on this machine, which nothing outside it can reach."""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

# Without the first, Ray binds to the machine's outward address. Both are read when it is imported.
VARIABLES = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
# Or each node starts a process for every core that it claims.
VARIABLES |= {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
_NODE = {
    "node_ip_address": "127.0.0.1",
    "object_store_memory": 80 << 20,
    "include_dashboard": False,
}


class LoopbackCluster:
    """A Ray head on this machine, to which nodes can be added."""

    def __init__(self) -> None:
        from ray.cluster_utils import Cluster

        self._cluster = Cluster()
        # That server asks the clouds' metadata addresses where it is, even with statistics off.
        with mock.patch("ray._private.node.Node.start_api_server"):
            self._cluster.add_node(num_cpus=0, no_monitor=True, **_NODE)
        self.address: str = self._cluster.address

    def add_node(self, **resources: Any) -> Any:
        return self._cluster.add_node(**_NODE, **resources)

    def close(self) -> None:
        import ray

        ray.shutdown()
        self._cluster.shutdown()


@contextlib.contextmanager
def started() -> Iterator[LoopbackCluster]:
    """Yields a running cluster, whose head runs no jobs."""
    # A short path, for Ray's sockets.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        own = {
            "RAY_TMPDIR": folder,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
        }
        with (
            mock.patch.dict(os.environ, VARIABLES | own),
            contextlib.closing(LoopbackCluster()) as cluster,
        ):
            yield cluster
