"""The mode of a session of `optimize`, `profile` or `verify`."""

from pathlib import Path

from rocmtune.core.client.commands import Extend
from rocmtune.core.errors import InputError
from rocmtune.core.session.outputs import FOLDER
from rocmtune.core.session.records import Trial
from rocmtune.core.session.settings import Settings
from rocmtune.core.session.state import Session
from rocmtune.core.session.store import Writer
from rocmtune.core.tuning.mode import RunContext, Runner
from rocmtune.core.tuning.output_format import BUNDLE, OutputFormat, Written
from rocmtune.core.tuning.server.mode import ServerMode
from rocmtune.core.tuning.view import View


class OptimizeMode(ServerMode):
    """This mode takes a server through phases, of which the search of its settings may be one."""

    name = "optimize"

    def owns(self, session: Session) -> bool:
        return bool(session.phases)

    def view(self, session: Session) -> View:
        from rocmtune.core.tuning.optimize.view import OptimizeView

        return OptimizeView(session)

    def check_request(
        self, session: Session, request: Extend, settings: Settings, *, is_running: bool
    ) -> None:
        super().check_request(session, request, settings, is_running=is_running)
        if settings.evaluation == "model":
            raise InputError("--evaluation model launches nothing, so nothing could be verified")

    def accept_request(self, writer: Writer, request: Extend, settings: Settings) -> None:
        from rocmtune.core.tuning.optimize import bundle_copy, phase_controls

        super().accept_request(writer, request, settings)
        phase_controls.go_on_with_more_time(writer, settings)
        if request.bundle_output:
            bundle_copy.order_a_copy(writer, request.bundle_output)

    def after_a_change_of_the_gate(self, writer: Writer) -> None:
        from rocmtune.core.tuning.optimize import gate_scores

        gate_scores.verify_again(writer)

    def make_runner(self, context: RunContext) -> Runner:
        from rocmtune.core.tuning.optimize.scheduler import PhaseScheduler

        target = self.target_of(context.writer.session)
        return PhaseScheduler(context.writer, context.environment, target, context.interference)

    def output_formats(self) -> list[OutputFormat]:
        bundle = OutputFormat(BUNDLE, "bundle", FOLDER, write=_write_the_bundle)
        return [bundle, *super().output_formats()]

    def offered_formats(self, session: Session) -> list[str]:
        names = super().offered_formats(session)
        return [BUNDLE, *names] if "bundle" in session.phases else names

    def trial_to_export(self, session: Session, trial_id: int | None) -> Trial:
        if trial_id is None and "bundle" in session.phases:
            raise InputError(
                "this session's verified script is part of its bundle, so give --format bundle; "
                "for the script of one trial, give --trial"
            )
        return super().trial_to_export(session, trial_id)

    def after_run(self, writer: Writer) -> None:
        from rocmtune.core.tuning.optimize import bundle_copy

        bundle_copy.copy_the_bundle(writer)

    def has_only_paused_work(self, session: Session) -> bool:
        """Returns False, since the runner has work until the last phase has ended."""
        return False

    def has_unconfirmed_choice(self, session: Session) -> bool:
        """Returns False, since only `redo` takes a finished session back to a phase."""
        return False


def _write_the_bundle(session: Session, path: Path) -> Written:
    from rocmtune.core.tuning.optimize import bundle

    if "bundle" not in session.phases:
        raise InputError("only `optimize` and `verify` make a bundle")
    return Written([path], bundle.write(session, path))
