"""Puts what a profiled server has left in order: its traces, and the untuned shapes of its log."""

import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rocmtune.core.backends.aiter.tables import misses, table
from rocmtune.core.errors import InputError
from rocmtune.core.hardware.stacks import SERVING_STACKS
from rocmtune.core.inputs.model_config import ModelConfig
from rocmtune.core.inputs.model_layers import linear_layers
from rocmtune.core.io.display import counted
from rocmtune.core.io.files import make_folder, write_atomically
from rocmtune.core.profiles import detection
from rocmtune.core.profiles.analysis import TraceOptions, analyse
from rocmtune.core.profiles.served_model import ServedModel, write
from rocmtune.core.serving import logs
from rocmtune.core.serving.adapters.adapter import number
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.session.records import Metrics, Params, Profile, canonical
from rocmtune.core.session.routing import Routing
from rocmtune.core.session.server_run import UNSET
from rocmtune.core.session.settings import BUILT_IN_STACK
from rocmtune.core.workers.jobs import Heartbeat

FOLDER, RAW_FOLDER, TRACES_FOLDER, UNTUNED_FOLDER = "profile", "raw", "traces", "untuned"
_CAPTURES = "capture_traces"
_OF_A_LATER_RANK = re.compile(r"(rank|TP)[-_]?[1-9]", re.IGNORECASE)
_KINDS_OF_A_SHARE = {
    "moe_time_share": ("moe",),
    "attention_time_share": ("attention", "linear attention"),
    "gemm_time_share": ("gemm",),
    "collective_time_share": ("collective",),
    "small_kernels_time_share": ("norm", "reduction", "elementwise", "moe routing"),
}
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
    time_shares: Metrics = field(default_factory=dict)
    """These metrics divide the kernels' time among the parts of the model."""
    uses_the_api: bool = False
    shapeless_share: float = 0.0
    """This share of the kernels' time has no op, as when graphs hide it."""
    hidden_by_graphs: list[str] = field(default_factory=list)
    """Where the GPU mostly waits for the host, launching these specs costs the host nothing."""


def served_model(command: ServerCommand, params: Params) -> ServedModel | None:
    """Returns the model as the server runs it with these settings, if its layers are known."""
    run, by_role = command.run, command.by_role(params)
    if run.traits.config is None:
        return None
    tp, kv_dtype = by_role.get("tp"), str(by_role.get("kv_dtype"))
    try:
        config = ModelConfig(run.model, run.traits.config)
        linear_layers(config, tp if isinstance(tp, int) else 1)
    except InputError:
        return None
    # Data-parallel attention divides the layers in another way, which only the trace can show.
    is_plain = isinstance(tp, int) and by_role.get("dp_attention") in (None, UNSET, False, 1)
    is_spread = by_role.get("ep") is True or number(by_role, "ep") > 1
    kv = "fp8" if kv_dtype.startswith("fp8") else None
    flag = command.short_names.get("graph_sizes")
    listed = params.get(flag, command.baseline_value(flag)) if flag else ""
    sizes = tuple(filter(None, map(int, re.findall(r"\d+", str(listed)))))
    return ServedModel(config, int(tp or 1) if is_plain else None, is_spread, kv, sizes)


@dataclass(frozen=True)
class GatherJob:
    """This job reads a profiled server's traces and log, in a worker process."""

    folder: Path
    log: Path
    capture_folder: str
    has_stages: bool
    """A pipeline's ranks are all read. Otherwise the first is enough, as all do the same work."""
    stack: str
    model: ServedModel | None = None

    @classmethod
    def of(
        cls,
        command: ServerCommand,
        params: Params,
        folder: Path,
        log: Path,
        capture_folder: str,
        routing: Sequence[Routing] = (),
    ) -> "GatherJob":
        has_stages = command.by_role(params).get("pp", 1) != 1
        model = served_model(command, params)
        model = model and replace(model, routing=tuple(routing))
        stack = command.run.framework if command.run.framework in SERVING_STACKS else BUILT_IN_STACK
        return cls(folder, log, capture_folder, has_stages, stack, model)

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
            found.notes[0] += (
                f"; the log names {counted(sum(map(len, shapes.values())), 'untuned shape')}"
            )
        found.notes += notes
        return found

    def _read_traces(self, found: ProfileOutputs) -> None:
        traces = self.folder / TRACES_FOLDER
        self._put_in_order(traces)
        if not (files := [file for file, _ in detection.trace_files(traces)]):
            raise InputError("the server's profiler wrote no trace")
        path = (
            traces
            if self.has_stages
            else min(files, key=lambda f: bool(_OF_A_LATER_RANK.search(f.name)))
        )
        if self.model:
            write(self.model, traces)
        analysis = analyse([path], TraceOptions(stack=self.stack))
        shares = {category.kind: category.share for category in analysis.categories()}
        found.time_shares = {
            metric: sum(shares.get(kind, 0.0) for kind in kinds)
            for metric, kinds in _KINDS_OF_A_SHARE.items()
        }
        found.profile, found.notes = analysis.profile, list(analysis.profile.notes)
        found.shapeless_share = analysis.trace.share_without_ops
        found.inputs.append(str(path.relative_to(self.folder)))
        if (timeline := analysis.trace.timeline) and timeline.span_us:
            found.busy_share = min(1.0, timeline.busy_us / timeline.span_us)
        if analysis.is_mostly_idle:
            # Imported here so that commands which read no trace start without numpy.
            from rocmtune.core.profiles.next_steps import Tuners
            from rocmtune.core.profiles.rows import rows_of

            rows = rows_of(analysis.trace.replayed(), analysis.profile.roof, Tuners())
            found.hidden_by_graphs = [canonical(row.spec) for row in rows if row.spec]
        # Without a roof, tuning still cannot save more than the targets' whole time.
        most = analysis.recoverable_share
        found.recoverable_share = found.busy_share * (
            analysis.tunable_share if most is None else most
        )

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
