"""This module finds the targets of a user's Python file, which it runs only in a worker."""

import importlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from rocmtune.core.errors import InputError
from rocmtune.core.io.display import first_line
from rocmtune.core.kernels.custom import loader
from rocmtune.core.kernels.custom.definitions import CompiledFunction, Definition
from rocmtune.core.session.records import Target
from rocmtune.core.workers.jobs import Heartbeat
from rocmtune.core.workers.process import Died, Raised, WorkerProcess

_TIMEOUT_S = 1800
# The backend that finds a compiled function's kernels, with its `targets_of`.
_COMPILED_FUNCTION_READER = "rocmtune.core.backends.inductor.capture"


@dataclass(frozen=True)
class DescribeJob:
    """This job runs a user's file, and returns a target for each shape of each definition."""

    file: str
    device: str

    def run(self, heartbeat: Heartbeat) -> list[Target]:
        digest = loader.digest_of(self.file)
        found = loader.definitions_in(self.file, digest)
        if not found:
            raise InputError(
                f"{self.file}: it defines no Tunable, TimedCommand or CompiledFunction"
            )
        try:
            targets = [t for name, each in found.items() for t in self._targets(digest, name, each)]
        except InputError as error:
            is_placed = str(error).startswith(self.file)
            raise InputError(str(error) if is_placed else f"{self.file}: {error}") from None
        except Exception as error:
            raise loader.explained(self.file, error) from None
        if not targets:
            raise InputError(f"{self.file}: it has no shape, or no kernel that can be tuned")
        # Shapes that are compiled as dynamic ones can share a kernel, and so an entry of the table.
        return list({target.spec.get("_key") or target.key: target for target in targets}.values())

    def _targets(self, digest: str, name: str, definition: Definition) -> Iterator[Target]:
        if not isinstance(definition, CompiledFunction):
            yield from loader.targets_of(self.file, digest, name, definition)
            return
        import torch

        from rocmtune.core.hardware import identity

        environment, _ = identity.inspect(self.device)
        if environment.kind == "cpu":
            raise InputError(f"{name} needs a GPU, since on a CPU Inductor makes no Triton kernels")
        torch.cuda.set_device(environment.devices[0].index)
        capture = importlib.import_module(_COMPILED_FUNCTION_READER)
        for shape in definition.shapes:
            loader.require_plain(f"a shape of {name}", list(shape.values()))
            yield from capture.targets_of(self.file, digest, name, dict(shape))


def is_definition_file(name: str) -> bool:
    return name.endswith(".py")


def read_definitions(name: str, device: str = "auto") -> list[Target]:
    """Returns the file's targets, and raises InputError if running it fails in any way."""
    worker = WorkerProcess([], _TIMEOUT_S)
    try:
        ending = worker.run_to_the_end(DescribeJob(str(Path(name).absolute()), device), _TIMEOUT_S)
    finally:
        worker.kill()
    if isinstance(ending, Died):
        raise InputError(f"{name}: {first_line(ending.failure.text)}")
    if isinstance(ending, Raised):
        raise InputError(ending.text)
    return cast(list[Target], ending.value)
