"""The mode of a session that tunes kernels, or times them for the estimator."""

import contextlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from rocmtune.core.client.commands import Extend
from rocmtune.core.errors import InputError
from rocmtune.core.io import files
from rocmtune.core.io.display import counted
from rocmtune.core.session.outputs import FOLDER, save
from rocmtune.core.session.records import Environment, Level, Profile, Target
from rocmtune.core.session.settings import Settings, Value
from rocmtune.core.session.state import Session
from rocmtune.core.session.store import Writer
from rocmtune.core.tuning.mode import Mode, RunContext, Runner
from rocmtune.core.tuning.output_format import OutputFormat, Written, check_export_path, csv_format
from rocmtune.core.tuning.view import View


class KernelMode(Mode):
    """This mode works through a queue of targets, to which a later request may add."""

    name = "kernels"
    tunes = "kernels"
    lacking_a_format = "a kernel session"
    times_kernels = True
    search_bounds = ("time_s", "saturation", "retune")
    failure_streak = 20
    progress_every_s = 10

    def owns(self, session: Session) -> bool:
        return session.server_target is None

    def view(self, session: Session) -> View:
        from rocmtune.core.tuning.kernels.view import KernelView

        return KernelView(session)

    def check_request(
        self, session: Session, request: Extend, settings: Settings, *, is_running: bool
    ) -> None:
        if any(target.server for target in request.targets):
            raise InputError(f"{session.folder} tunes {self.tunes}; give --session a new folder")
        if settings.evaluation != "real":
            raise InputError("--evaluation is for servers; kernels are always measured")

    def accept_request(self, writer: Writer, request: Extend, settings: Settings) -> None:
        known = {target.key for target in writer.session.targets.values()}
        if added := [target for target in request.targets if target.key not in known]:
            writer.save(*added)
        _drop_other_versions(writer, request.targets)
        if request.profile:
            _adopt_profile(writer, request.profile, request.targets)
        if added:
            writer.log(f"added {counted(len(added), 'target')} to the {len(known)} in this session")

    def make_runner(self, context: RunContext) -> Runner:
        from rocmtune.core.tuning.kernels.scheduler import KernelScheduler
        from rocmtune.core.workers.executor import Executor

        executor = Executor(context.environment.devices, context.first_workers)
        return KernelScheduler(
            context.writer, context.environment, executor, context.interference, context.pool
        )

    def output_formats(self) -> list[OutputFormat]:
        from rocmtune.core.backends import stack_exports
        from rocmtune.core.tuning.kernels import csv_exports

        tables = [csv_format(name, text) for name, text in csv_exports.FORMATS.items()]
        return tables + [
            OutputFormat(name, "tuned", FOLDER, write=partial(_write_for_a_stack, name))
            for name in stack_exports.names()
        ]

    def offered_formats(self, session: Session) -> list[str]:
        from rocmtune.core.backends import stack_exports
        from rocmtune.core.tuning.kernels import csv_exports

        return [*stack_exports.names_for(session), *csv_exports.FORMATS]

    def possible_values(self, session: Session, name: str) -> list[Value]:
        from rocmtune.core.kernels import registry

        values: list[Value] = []
        if environment := session.run.environment:
            for target in session.targets.values():
                with contextlib.suppress(InputError):
                    family, spec = registry.routed(target, session.discoveries.get(target.id))
                    for space in registry.spaces(family, spec, environment).values():
                        values += space.choices.get(name, ())
        return values

    def start_warnings(self, session: Session, environment: Environment) -> list[str]:
        from rocmtune.core.tuning.kernels import discovery

        return discovery.unloadable_work(session, environment.stack)

    def closing_remarks(self, session: Session) -> list[tuple[str, Level]]:
        remarks: list[tuple[str, Level]] = []
        if cut := [t for t in session.targets.values() if t.search_ended_by == "time"]:
            skipped = sum(target.state == "skipped" for target in cut)
            text = (
                f"time ended the search of {counted(len(cut), 'target')}, {skipped} of them "
                "before it began; only a larger --time goes further"
            )
            remarks.append((text, "warning" if skipped else "info"))
        tuned = sum(found.is_tuned for found in session.discoveries.values())
        if tuned and not session.settings.collect:
            text = f"the stack's tables have {counted(tuned, 'target')} already; see --retune"
            remarks.append((text, "info"))
        return remarks


def _write_for_a_stack(format_name: str, session: Session, output: Path) -> Written:
    from rocmtune.core.backends import stack_exports

    if not str(output).isprintable():
        raise InputError(f"{str(output)!r} cannot stand in a line of shell; choose another path")
    export = stack_exports.export_of(session, format_name, output)
    if not export.files:
        reason = export.warnings[-1] if export.warnings else "no target has a result of that kind"
        raise InputError(f"--format {format_name} has nothing to write: {reason}")
    if output.absolute() not in export.files:
        FOLDER.check_name(output)
    for path, text in export.files.items():
        check_export_path(session, path, text)
    for path, text in export.files.items():
        files.make_folder(path.parent)
        export.warnings += save(path, text)
    return Written(list(export.files), export.warnings, export.lines)


def _drop_other_versions(writer: Writer, given: Sequence[Target]) -> None:
    """Prunes the targets of a user's file, except those of the version that was given last."""
    digests = {t.spec["_file"]: t.spec["_digest"] for t in given if "_file" in t.spec}
    for file, digest in digests.items():
        its = [t for t in writer.session.targets.values() if t.spec.get("_file") == file]
        if any(not target.pruned and target.spec["_digest"] != digest for target in its):
            for target in its:
                target.pruned = target.spec["_digest"] != digest
            writer.save(*its)
            writer.log(f"{its[0].source} has changed, so its earlier targets are pruned")


def _adopt_profile(writer: Writer, profile: Profile, its_targets: Sequence[Target]) -> None:
    """Stores a profile in place of any earlier one, whose times would not add up with its own."""
    session = writer.session
    profile.id = session.profile.id if session.profile else 0
    profiled = {target.key: target for target in its_targets}
    for target in session.targets.values():
        found = profiled.get(target.key)
        if target.profiled_us != (found and found.profiled_us):
            target.profiled_us = found.profiled_us if found else None
            target.recoverable_us = found.recoverable_us if found else None
            writer.save(target)
    writer.save(profile)
