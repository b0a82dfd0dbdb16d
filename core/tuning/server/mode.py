"""The mode of a session that tunes a server's settings."""

from collections.abc import Callable

from rocmtune.core.client.commands import Extend
from rocmtune.core.errors import InputError
from rocmtune.core.session import points, rules
from rocmtune.core.session.forecast import Forecast
from rocmtune.core.session.outputs import CSV, PATCH_FILE, SHELL_SCRIPT
from rocmtune.core.session.records import Condition, Target, Trial
from rocmtune.core.session.settings import Settings, Value
from rocmtune.core.session.state import Session
from rocmtune.core.session.store import Writer
from rocmtune.core.tuning.mode import (
    INCOMPARABLE,
    Mode,
    RunContext,
    Runner,
    has_timings,
    reopen_searches,
)
from rocmtune.core.tuning.output_format import (
    PATCH,
    PLAN,
    PLAN_SCRIPT,
    SCRIPT,
    OutputFormat,
    csv_format,
)
from rocmtune.core.tuning.view import View

FORECAST_KINDS = {PLAN: CSV, PLAN_SCRIPT: SHELL_SCRIPT}


class ServerMode(Mode):
    """This mode has one target, a server, which it launches once or more for each trial."""

    name = "server"
    tunes = "a server"
    lacking_a_format = "a session without --evaluation"
    times_kernels = False
    search_bounds = ("time_s", "patience", "strategy", "evaluation")
    failure_streak = 3
    progress_every_s = 60

    def owns(self, session: Session) -> bool:
        return session.server_target is not None and not session.phases

    def view(self, session: Session) -> View:
        if session.forecast and not self.needs_devices(session.settings):
            from rocmtune.core.tuning.server.forecast_view import ForecastView

            return ForecastView(session)
        from rocmtune.core.tuning.server.view import ServerView

        return ServerView(session)

    def check_request(
        self, session: Session, request: Extend, settings: Settings, *, is_running: bool
    ) -> None:
        """Refuses kernels and Ray, and after a measurement, another command, load or limit."""
        from rocmtune.core.tuning.server import gate_checks

        described = next((target.server for target in request.targets if target.server), None)
        if request.targets and described is None:
            raise InputError(f"{session.folder} tunes {self.tunes}; give --session a new folder")
        stored = points.server_of(self.target_of(session))
        changed = stored.differences_from(described) if described else []
        if changed and (has_timings(session) or is_running):
            what = ", ".join(changed)
            raise InputError(f"{session.folder} was measured with another {what}, {INCOMPARABLE}")
        gate_checks.gate_after(session, described)
        if settings.ray:
            raise InputError("--ray is for kernels; a server is tuned on the node that it runs on")

    def accept_request(self, writer: Writer, request: Extend, settings: Settings) -> None:
        from rocmtune.core.tuning.server import gate_checks

        target = self.target_of(writer.session)
        described = request.targets[0].server if request.targets else None
        if gate_checks.adopt(writer, target, gate_checks.gate_after(writer.session, described)):
            self.after_a_change_of_the_gate(writer)
        if request.targets:
            _adopt_server(writer, target, request.targets[0])

    def after_a_change_of_the_gate(self, writer: Writer) -> None:
        """Takes back what else the old accuracy gate decided. A search has nothing else."""

    def make_runner(self, context: RunContext) -> Runner:
        from rocmtune.core.tuning.server.scheduler import ServerScheduler

        target = self.target_of(context.writer.session)
        return ServerScheduler(context.writer, context.environment, target, context.interference)

    def output_formats(self) -> list[OutputFormat]:
        from rocmtune.core.tuning.server import csv_exports

        def table(name: str, text: Callable[[Session, Target], str]) -> OutputFormat:
            return csv_format(name, lambda session: text(session, self.target_of(session)))

        return [
            OutputFormat(
                SCRIPT,
                "serve.sh",
                SHELL_SCRIPT,
                self._launch_script,
                takes_a_trial=True,
                warnings=self._script_warnings,
            ),
            OutputFormat(
                PATCH,
                "serve.patch",
                PATCH_FILE,
                self._patch,
                lacking_it="a session that did not start from a script, a container or a manifest",
                takes_a_trial=True,
                warnings=self._script_warnings,
            ),
            *(table(name, text) for name, text in csv_exports.FORMATS.items()),
            _forecast_format(PLAN, "plan.csv", takes_a_trial=False),
            _forecast_format(PLAN_SCRIPT, "serve.sh", takes_a_trial=True),
        ]

    def offered_formats(self, session: Session) -> list[str]:
        from rocmtune.core.tuning.server import csv_exports

        patch = [PATCH] if points.server_of(self.target_of(session)).origin else []
        return [SCRIPT, *patch, *csv_exports.FORMATS, *(FORECAST_KINDS if session.forecast else ())]

    def possible_values(self, session: Session, name: str) -> list[Value]:
        searched = points.server_of(self.target_of(session)).searched or {}
        return [v for each, values in searched.items() if rules.word(each) == name for v in values]

    def check_can_run(self, session: Session) -> None:
        if not points.has_command(self.target_of(session)):
            raise InputError(
                f"{session.folder} holds imported results only, so there is nothing to launch"
            )

    def needs_devices(self, settings: Settings) -> bool:
        return settings.evaluation != "model"

    def run_without_devices(self, writer: Writer) -> None:
        from rocmtune.core.tuning.server import forecasts

        forecasts.forecast_alone(writer, self.target_of(writer.session))

    def stored_condition(self, session: Session, condition: Condition) -> Condition:
        """Spells a role as the server does, so that `tp=8` is about --tensor-parallel-size."""
        from rocmtune.core.serving.command import ServerCommand

        command = ServerCommand(points.server_of(self.target_of(session)))
        setting = command.short_names.get(condition.name)
        if setting is None:
            return condition
        value = str(command.spelled(setting, condition.value)).lower()
        return Condition(rules.word(setting), condition.operator, value)

    def _launch_script(self, session: Session, trial_id: int | None) -> str:
        """Returns the script of a trial, which by default is the proven winner or the baseline."""
        from rocmtune.core.tuning.server import script

        trial = self.trial_to_export(session, trial_id)
        return script.script_of(session, self.target_of(session), trial)

    def _patch(self, session: Session, trial_id: int | None) -> str:
        from rocmtune.core.tuning.server import script

        trial = self.trial_to_export(session, trial_id)
        return script.patch_of(session, self.target_of(session), trial)

    def trial_to_export(self, session: Session, trial_id: int | None) -> Trial:
        from rocmtune.core.tuning.server import script

        return script.trial_to_export(session, self.target_of(session), trial_id)

    def _script_warnings(self, session: Session, trial_id: int | None) -> list[str]:
        from rocmtune.core.tuning.server import script

        return script.warnings_of(session, self.target_of(session), trial_id)

    @staticmethod
    def target_of(session: Session) -> Target:
        target = session.server_target
        assert target is not None
        return target


def forecast_export(forecast: Forecast, format_name: str, option: int | None) -> str:
    """Returns a forecast as a table of all its points, or as the script of one option."""
    from rocmtune.core.planning import exports

    if format_name == PLAN:
        return exports.as_table(forecast)
    return exports.script_of(forecast, option)


def _forecast_format(name: str, file_name: str, *, takes_a_trial: bool) -> OutputFormat:
    def text(session: Session, option: int | None) -> str:
        assert session.forecast is not None
        return forecast_export(session.forecast, name, option)

    return OutputFormat(name, file_name, FORECAST_KINDS[name], text, takes_a_trial=takes_a_trial)


def _adopt_server(writer: Writer, target: Target, described: Target) -> None:
    """Stores a new description, but keeps the shell's variables as they were first measured."""
    old, new = points.server_of(target), points.server_of(described)
    if has_timings(writer.session):
        if new.inherited_env != old.inherited_env:
            writer.log(
                "your shell exports other server variables now; the session keeps its own",
                "warning",
            )
        traits = old.traits.model_copy(update={"config": old.traits.config or new.traits.config})
        kept = {
            name: getattr(old, name) for name in ("inherited_env", "inherited_masks", "capacities")
        }
        if not old.traffic.finds_its_load:
            # Its baseline was measured at fixed loads, which a search would not match.
            kept["traffic"] = new.traffic.model_copy(update={"finds_its_load": False})
        secret_env = tuple(dict.fromkeys([*old.secret_env, *new.secret_env]))
        new = new.model_copy(update={**kept, "secret_env": secret_env, "traits": traits})
    settled = {name: getattr(old, name) for name in ("searched", "negatable", "listed_flags")}
    if new.model_copy(update=settled | {"origin": old.origin}) != old:
        target.server, target.spec, target.name = new, described.spec, described.name
        target.objective, target.device_count = described.objective, described.device_count
        reopen_searches(writer)
        writer.save(target)
    elif new.origin != old.origin:
        target.server = old.model_copy(update={"origin": new.origin})
        writer.save(target)
