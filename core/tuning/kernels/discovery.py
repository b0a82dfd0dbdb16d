"""The scheduling and recording of discoveries, the first step of a target that a stack runs."""

import json
from pathlib import Path

from rocmtune.core.backends.discovery import DiscoveryJob, DiscoveryResult
from rocmtune.core.backends.registry import runs_on_stack
from rocmtune.core.hardware.stacks import SERVING_STACKS
from rocmtune.core.io.files import write_atomically
from rocmtune.core.kernels import registry
from rocmtune.core.session.records import Device, Environment, Target
from rocmtune.core.session.state import Session
from rocmtune.core.session.store import Writer
from rocmtune.core.tuning.kernels.recorder import TrialRecorder
from rocmtune.core.workers.process import Died, Done, Ending

_MOST_DEATHS = 50


def unloadable_work(session: Session, stack: str) -> list[str]:
    """Returns a warning for each built-in family that a serving stack has no table for."""
    families = {t.family for t in session.targets.values() if registry.sizes(t.family)}
    return [
        f"{stack} does not load {family} winners, so theirs is a gain only for the Python API"
        for family in sorted(families)
        if stack in SERVING_STACKS and not runs_on_stack(family, stack)
        if not session.settings.collect
    ]


class Discoveries:
    """This decides which targets need a discovery, makes their jobs, and records the results."""

    def __init__(self, writer: Writer, environment: Environment, recorder: TrialRecorder) -> None:
        self._writer, self._session = writer, writer.session
        self._environment = environment
        self._recorder = recorder
        self._journal_bytes_at_deaths: dict[int, list[int]] = {}
        self._said: set[str] = set()

    def is_due(self, target: Target) -> bool:
        """Returns whether the target must be discovered before it can be tuned."""
        if target.search_ended_by or not runs_on_stack(target.family, self._environment.stack):
            return False
        found = self._session.discoveries.get(target.id)
        if found is None:
            # A target that began on the built-in kernels stays there, or its trials would be mixed.
            return self._session.baseline_of(target) is None
        return found.is_tuned and self._session.settings.retune

    def close_if_nothing_to_tune(self, target: Target) -> None:
        """Ends the search of a target that the stack has tuned already, or has no table for."""
        found = self._session.discoveries.get(target.id)
        is_tuned = found and found.is_tuned and not self._session.settings.collect
        if found and (is_tuned or not found.consumer) and not self.is_due(target):
            target.search_ended_by = "stack"
            self._writer.save(target)

    def job_for(self, target: Target, device: Device) -> DiscoveryJob:
        settings = self._session.settings
        return DiscoveryJob(target, settings, self._environment, device, self._journal(target))

    def record(self, target: Target, ending: Ending) -> None:
        """Stores a discovery's result or failure. After a worker's death it may stay due."""
        journal = self._journal(target)
        if isinstance(ending, Died):
            if ending.with_its_node:
                return
            sizes = self._journal_bytes_at_deaths.setdefault(target.id, [])
            sizes.append(journal.stat().st_size if journal.exists() else 0)
            # The journal names the kernel that it died of, and the next try goes on after that.
            if sizes[-1] not in sizes[:-1] and len(sizes) <= _MOST_DEATHS:
                last = journal.read_text().splitlines()[-1:] if sizes[-1] else []
                what = f"of {json.loads(last[0])[0]}, which is left out" if last else "early on"
                self._writer.log(f"{target.name}: a worker died {what}; going on", "warning")
                return
        if not isinstance(ending, Done):
            self._recorder.fail_target(target, ending.text)
        elif isinstance(ending.value, DiscoveryResult):
            self._save(target, ending.value)
        else:
            return  # It was cancelled.
        journal.unlink(missing_ok=True)

    def _save(self, target: Target, discovered: DiscoveryResult) -> None:
        found, earlier = discovered.discovery, self._session.discoveries.get(target.id)
        found.id = earlier.id if earlier else 0
        for trial in discovered.profiled:
            trial.target_id = target.id
        for name, data in discovered.files.items():
            # Its name has its digest, so one that is there already is the same.
            if not (path := self._session.folder / name).exists():
                write_atomically(path, data.decode())
        self._writer.save(found, *discovered.profiled)
        # A model's many shapes mostly share one reason.
        if found.consumer is None and found.note and found.note not in self._said:
            self._said.add(found.note)
            self._writer.log(f"{target.name} is skipped: {found.note}", "warning")
        for warning in [each for each in discovered.warnings if each not in self._said]:
            self._said.add(warning)
            self._writer.log(warning, "warning")

    def _journal(self, target: Target) -> Path:
        return self._session.folder.absolute() / f"screening-{target.id}.jsonl"
