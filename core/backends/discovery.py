"""Finds out, in a worker, how the stack runs a target and what it could load instead."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from rocmtune.core.backends import gemm_routes
from rocmtune.core.backends.aiter import fused_moe, gemm, triton_gemm
from rocmtune.core.backends.discovery_context import DiscoveryContext, NothingToLoadError
from rocmtune.core.backends.gemm_workload import StackGemm
from rocmtune.core.backends.triton_moe import provider
from rocmtune.core.backends.tunableop import provider as tunableop
from rocmtune.core.backends.vllm_attention import provider as vllm_attention
from rocmtune.core.hardware.stacks import SERVING_STACKS
from rocmtune.core.session.records import Device, Discovery, Environment, Target, Trial
from rocmtune.core.session.settings import BUILT_IN_STACK, Settings
from rocmtune.core.workers.jobs import Heartbeat


def is_the_stacks(family: str, stack: str) -> bool:
    """Whether the stack runs that family on kernels of its own, which rocmtune can tune."""
    if family in ("moe", "attention"):
        return stack in (SERVING_STACKS if family == "moe" else ("vllm",))
    return family in ("gemm", "batched_gemm") and stack != BUILT_IN_STACK


@dataclass(frozen=True)
class Discovered:
    discovery: Discovery
    profiled: list[Trial]
    warnings: list[str]
    files: dict[str, bytes]


@dataclass(frozen=True)
class DiscoveryJob:
    target: Target
    settings: Settings
    environment: Environment
    device: Device
    journal: Path

    def run(self, heartbeat: Heartbeat) -> Discovered:
        from rocmtune.core.measure.runner import timer_for

        timer = timer_for(self.settings, self.environment, self.device)
        with tempfile.TemporaryDirectory() as scratch:
            # A cluster's node may not have the session's folder.
            folder = self.journal.parent if self.journal.parent.is_dir() else Path(scratch)
            journal = folder / self.journal.name
            inquiry = DiscoveryContext(
                self.target, self.settings, self.environment, timer, heartbeat, journal
            )
            try:
                by_family = {"moe": _of_moe, "attention": vllm_attention.discover}
                found = by_family.get(self.target.family, _of_gemm)(inquiry)
            except NothingToLoadError as error:
                found = Discovery(note=str(error))
        found = replace(found, target_id=self.target.id)
        return Discovered(found, inquiry.profiled, inquiry.warnings, inquiry.files)


def _of_moe(inquiry: DiscoveryContext) -> Discovery:
    with inquiry.patiently():
        has_aiter = gemm_routes.uses_aiter(inquiry.environment.stack, for_moe=True)
    return fused_moe.discover(inquiry) if has_aiter else provider.discover(inquiry)


def _of_gemm(inquiry: DiscoveryContext) -> Discovery:
    stack = inquiry.environment.stack
    with inquiry.patiently():
        route = gemm_routes.route_of(inquiry, StackGemm.from_spec(inquiry.target.spec))
    spec = route.spec | {"stack": stack}
    workload = StackGemm.from_spec(inquiry.target.spec | spec)
    if route.name in (gemm_routes.VLLM_OWN, gemm_routes.SGLANG_OWN):
        note = f"{stack} runs a kernel here that reads no table that rocmtune can tune"
        found = Discovery(consumer=route.name, note=note)
    elif route.name == gemm_routes.TUNABLEOP:
        found = tunableop.discover(inquiry, workload)
    elif route.name == gemm_routes.AITER_TRITON:
        facts = {"triton": triton_gemm.facts_of(workload)}
        note = f"{stack} calls AITER's Triton GEMM itself, so only its tiles are tuned"
        found = Discovery(consumer=route.name, facts=facts, note=note)
    else:
        found = gemm.discover(inquiry, route.name, spec)
    return replace(found, spec=spec | found.spec)
