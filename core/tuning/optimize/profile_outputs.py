"""Puts what a profiled server has left in order: its traces, and the untuned shapes of its log."""

import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from rocmtune.core.backends.aiter.tables import misses, table
from rocmtune.core.errors import InputError
from rocmtune.core.io.files import make_folder, write_atomically
from rocmtune.core.profiles import detection
from rocmtune.core.profiles.analysis import TraceOptions, analyse
from rocmtune.core.serving import logs
from rocmtune.core.session.records import Profile, canonical
from rocmtune.core.workers.jobs import Heartbeat

FOLDER, RAW_FOLDER, TRACES_FOLDER, UNTUNED_FOLDER = "profile", "raw", "traces", "untuned"
_CAPTURES = "capture_traces"
_OF_A_LATER_RANK = re.compile(r"(rank|TP)[-_]?[1-9]", re.IGNORECASE)
_OF_OUR_API = re.compile(r"tuned config in rocmtune,|is tuned as M:")


@dataclass
class ProfileOutputs:
    """This holds what was gathered from a profiled server. `ProfileFacts` describes its figures."""

    inputs: list[str] = field(default_factory=list)
    """These are the files to tune, within the profile's folder."""
    notes: list[str] = field(default_factory=list)
    """The first of these is the summary, and the others are warnings."""
    profile: Profile | None = None
    busy_share: float = 1.0
    recoverable_share: float | None = None
    """Tuning could save at most this share. It is None if some shapes' time is not known."""
    uses_the_api: bool = False
    has_captures: bool = False
    hidden_by_graphs: list[str] = field(default_factory=list)
    """Where the GPU mostly waits for the host, launching these specs costs the host nothing."""


@dataclass(frozen=True)
class GatherJob:
    """This job reads a profiled server's traces and log, in a worker process."""

    folder: Path
    log: Path
    capture_folder: str
    has_stages: bool
    """A pipeline's ranks are all read. Otherwise the first is enough, as all do the same work."""
    with_experts: bool

    def run(self, heartbeat: Heartbeat) -> ProfileOutputs:
        found = ProfileOutputs(uses_the_api=bool(_OF_OUR_API.search(logs.read(self.log))))
        try:
            self._read_traces(found)
        except InputError as error:
            found.notes.append(str(error))
        shapes, notes = misses.harvest([self.log])
        for family, its_shapes in shapes.items():
            make_folder(self.folder / UNTUNED_FOLDER)
            name = f"{UNTUNED_FOLDER}/{family.untuned_name}"
            write_atomically(self.folder / name, table.as_text(family.shape, its_shapes))
            found.inputs.append(name)
        if shapes:
            found.recoverable_share = None
            found.notes[0] += f"; the log names {sum(map(len, shapes.values()))} untuned shape(s)"
        found.notes += notes
        return found

    def _read_traces(self, found: ProfileOutputs) -> None:
        traces = self.folder / TRACES_FOLDER
        self._put_in_order(traces)
        found.has_captures = (traces / _CAPTURES).is_dir()
        if not (files := [file for file, _ in detection.trace_files(traces)]):
            raise InputError("the server's profiler wrote no trace")
        path = (
            traces
            if self.has_stages
            else min(files, key=lambda f: bool(_OF_A_LATER_RANK.search(f.name)))
        )
        analysis = analyse([path], TraceOptions(with_experts=self.with_experts))
        found.profile, found.notes = analysis.profile, list(analysis.profile.notes)
        found.inputs.append(str(path.relative_to(self.folder)))
        if (timeline := analysis.trace.timeline) and timeline.span_us:
            found.busy_share = min(1.0, timeline.busy_us / timeline.span_us)
        if analysis.is_mostly_idle:
            # Imported here so that commands which read no trace start without numpy.
            from rocmtune.core.profiles.rows import rows_of

            rows = rows_of(analysis.trace.replayed())
            found.hidden_by_graphs = [canonical(row.spec) for row in rows if row.spec]
        priorities = (entry.priority for entry in analysis.ranked if entry.row.spec)
        found.recoverable_share = found.busy_share * sum(priorities)

    def _put_in_order(self, traces: Path) -> None:
        """Puts the ranks in one folder and the captures beside them, as `queue` reads them."""
        raw = self.folder / RAW_FOLDER
        make_folder(traces)
        for file in sorted(raw.rglob("*.json*")):
            parts = file.relative_to(raw).parts
            if self.capture_folder not in parts:
                file.rename(traces / "-".join(parts))
            elif self.has_stages or not _OF_A_LATER_RANK.search("/".join(parts)):
                make_folder(traces / _CAPTURES)
                file.rename(traces / _CAPTURES / file.name)
        shutil.rmtree(raw, ignore_errors=True)
