"""Activates an export as a user would, and checks that the stack then runs each winner, rightly."""

from __future__ import annotations

import functools
import json
import logging
import logging.handlers
import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from rocmtune.core.backends import call_spy, gemm_routes, stack_layers
from rocmtune.core.backends.aiter import fused_moe, installation, triton_gemm
from rocmtune.core.backends.aiter.tables.kinds import FAMILIES
from rocmtune.core.backends.gemm_workload import StackGemm
from rocmtune.core.backends.moe_workload import StackMoe
from rocmtune.core.backends.triton_moe import provider
from rocmtune.core.backends.triton_moe.stack_kernels import moe_stack
from rocmtune.core.backends.tunableop import provider as tunableop
from rocmtune.core.backends.vllm_attention import provider as vllm_attention
from rocmtune.core.io.display import first_line
from rocmtune.core.kernels import registry
from rocmtune.core.session.records import Discovery, Environment, Params, Target, Trial
from rocmtune.core.session.settings import Settings
from rocmtune.core.workers.jobs import CandidateError, Heartbeat
from rocmtune.core.workers.process import describe_exception

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Deployed:
    target: Target
    discovery: Discovery | None
    winner: Trial


@dataclass(frozen=True)
class CheckDeploymentJob:
    deployed: Sequence[Deployed]
    activation: Sequence[str]
    environment: Environment
    settings: Settings

    def run(self, heartbeat: Heartbeat) -> dict[int, float | str]:
        """By trial, its error; or what went wrong."""
        self._activate()
        found: dict[int, float | str] = {}
        for each in self.deployed:
            heartbeat()
            try:
                found[each.winner.id] = self._error_of(each)
            except CandidateError as error:
                found[each.winner.id] = str(error)
            except Exception as error:
                found[each.winner.id] = first_line(describe_exception(error))
        return found

    def _activate(self) -> None:
        os.environ["AITER_LOG_TUNED_CONFIG"] = "1"
        names: dict[str, object] = {}
        copies = []
        for line in self.activation:
            if line.startswith("export "):
                variable, _, value = shlex.split(line)[1].partition("=")
                os.environ[variable] = value
            elif line.startswith("python3 "):
                subprocess.run([sys.executable, shlex.split(line)[1]], check=True)
            elif line.startswith("cp "):
                copies.append(tuple(map(Path, shlex.split(line, comments=True)[-2:])))
            else:
                exec(line, names)
        if copies:
            triton_gemm.read_as_if_copied(copies)

    def _device(self) -> torch.device:
        import torch

        if self.environment.kind == "cpu":
            return torch.device("cpu")
        torch.cuda.set_device(self.environment.devices[0].index)
        return torch.device("cuda", self.environment.devices[0].index)

    def _error_of(self, each: Deployed) -> float:

        from rocmtune.core.measure.buffers import BenchmarkBuffers

        device, params = self._device(), each.winner.params
        name, spec = registry.routed(each.target, each.discovery)
        if name == "inductor":
            return self._error_of_compiled(spec, params)
        if name == fused_moe.CONSUMER:
            installation.use_the_tables_of(self.environment.stack)
            fused_moe.operator_time_us(json.loads(str(spec["key"])), {}, expected=params)
            return 0.0

        workload, baseline = registry.workload(name, spec), registry.family(name).baseline
        baseline.warm_up(workload)
        log = _aiters_log()
        # A flag is no part of the environment, so it is handed over as a server's would be.
        is_flagged = name == vllm_attention.CONSUMER
        kernel = baseline.bind(workload, params if is_flagged else {}, self.environment)
        if isinstance(workload, StackGemm) and workload.is_watched:
            kernel = stack_layers.kernel_of(workload.stack, workload)
            _require(_layer_reaches(name, workload, device))
        error = BenchmarkBuffers(workload, device, 1, 1).check_alone(
            kernel, self.settings.tolerance_eps
        )
        if is_flagged:
            _require(any(line.endswith(f" {params['backend']}") for line in self.activation))
        elif name == gemm_routes.TUNABLEOP:
            _require(tunableop.is_loaded(str(spec["table"]), str(params["solution"])))
        elif name == provider.CONSUMER:
            assert isinstance(workload, StackMoe)
            _require(moe_stack(workload.stack).configs_today(workload, workload.m)[0] == params)
        elif name != gemm_routes.AITER_TRITON:
            ours = os.environ[FAMILIES[str(spec["table"])].variable]
            signs = "is tuned", ours, f"M:{spec['M']}, N:{spec['N']}, K:{spec['K']}"
            lines = [record.getMessage() for record in log.buffer]
            _require(any(all(sign in line for sign in signs) for line in lines))
        if isinstance(workload, StackGemm) and each.winner.provider == "triton":
            _require(triton_gemm.has_the_tiles(workload, params))
        return error

    def _error_of_compiled(self, spec: Params, params: Params) -> float:
        from rocmtune.core.backends.inductor import capture
        from rocmtune.core.measure.accuracy import Reference

        source = capture.Source(
            *(str(spec[n]) for n in ("_file", "_digest", "definition", "shape"))
        )
        kernels = {}
        out = capture.launch_all(source, lambda k, _: kernels.update({capture.key_of(k): k}))
        _require(capture.config_in_use(kernels[str(spec["_key"])]) == params)
        expected = capture.definition_of(source).function(*capture.inputs_of(source))
        return Reference(expected.float()).check(out, self.settings.tolerance_eps * 2.0**-15)


@functools.cache
def _aiters_log() -> logging.handlers.BufferingHandler:
    """For the whole process, since AITER logs a shape only once, and a stack may ask early."""
    logger, handler = logging.getLogger("aiter"), logging.handlers.BufferingHandler(sys.maxsize)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    return handler


def _layer_reaches(route: str, gemm: StackGemm, device: torch.device) -> bool:
    """A stack can look a row up, as vLLM does to choose a kernel, and then run something else."""
    import torch

    inputs = gemm.make_inputs(torch.Generator(device).manual_seed(0))
    layer = stack_layers.load(gemm.stack, gemm, inputs)
    reached = call_spy.watch(layer.call, gemm_routes.uses_aiter(gemm.stack))
    if route == gemm_routes.TUNABLEOP:
        return reached.torch_call is not None
    if route == gemm_routes.AITER_TRITON:
        return reached.tiles == triton_gemm.CONFIG_NAME
    return reached.table == gemm.table


def _require(is_in_use: bool) -> None:
    if not is_in_use:
        raise CandidateError("error", "a new process did not take the winner from the export")
