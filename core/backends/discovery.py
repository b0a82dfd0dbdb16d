"""The job that finds out, in a worker, how the stack runs a target and what else it could load."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from rocmtune.core.backends import gemm_routes, registry
from rocmtune.core.backends.backend import DiscoveryContext, NothingToLoadError
from rocmtune.core.backends.gemm_workload import StackGemm
from rocmtune.core.backends.stack_layers import GEMM_FAMILIES
from rocmtune.core.session.records import Device, Discovery, Environment, Target, Trial
from rocmtune.core.session.settings import Settings
from rocmtune.core.workers.jobs import Heartbeat


@dataclass(frozen=True)
class DiscoveryResult:
    """The result holds a discovery, with the outputs that its context collected."""

    discovery: Discovery
    profiled: list[Trial]
    warnings: list[str]
    files: dict[str, bytes]


@dataclass(frozen=True)
class DiscoveryJob:
    """This job finds the backend that runs a target, and has that backend discover it."""

    target: Target
    settings: Settings
    environment: Environment
    device: Device
    journal: Path

    def run(self, heartbeat: Heartbeat) -> DiscoveryResult:
        from rocmtune.core.measure.runner import timer_for

        timer = timer_for(self.settings, self.environment, self.device)
        with tempfile.TemporaryDirectory() as scratch:
            # A cluster's node may not have the session's folder.
            folder = self.journal.parent if self.journal.parent.is_dir() else Path(scratch)
            journal = folder / self.journal.name
            context = DiscoveryContext(
                self.target, self.settings, self.environment, timer, heartbeat, journal
            )
            try:
                found = _discover(context)
            except NothingToLoadError as error:
                found = Discovery(note=str(error))
        found = replace(found, target_id=self.target.id)
        return DiscoveryResult(found, context.profiled, context.warnings, context.files)


def _discover(context: DiscoveryContext) -> Discovery:
    family, stack = context.target.family, context.environment.stack
    for backend in reversed(registry.backends().values()):
        if backend.serves(family, stack) and backend.applies(context):
            return backend.discover(context)
    if family not in GEMM_FAMILIES:
        raise NothingToLoadError(f"{stack} runs it on no kernel that rocmtune can tune")
    with context.keep_alive():
        route = gemm_routes.route_of(context, StackGemm.from_spec(context.target.spec))
    spec = route.spec | {"stack": stack} | ({"table": route.table} if route.table else {})
    found = registry.backend(route.backend).discover(replace(context, route_spec=spec))
    return replace(found, spec=spec | found.spec)
