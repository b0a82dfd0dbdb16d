"""This module lets the estimator guide the search of a server's settings."""

import itertools
import math
from dataclasses import replace

from rocmtune.core.errors import InputError
from rocmtune.core.estimate.deployment import Layout
from rocmtune.core.estimate.estimator import Estimator
from rocmtune.core.estimate.replica import DoesNotFitError
from rocmtune.core.estimate.simulator import Case
from rocmtune.core.estimate.system import system_named
from rocmtune.core.planning import options, wording
from rocmtune.core.planning.modelled_server import ModelledServer
from rocmtune.core.serving import layout_flags
from rocmtune.core.serving.space import search_space
from rocmtune.core.session import points
from rocmtune.core.session.forecast import Forecast, PlanOption
from rocmtune.core.session.records import LoadResult, Params, Target
from rocmtune.core.session.server_run import LATENCY
from rocmtune.core.session.state import Session

_ESTIMATED_OBJECTIVES = ("tok_s_per_gpu", "tok_s_per_user", "output_tok_s", "total_tok_s_per_gpu")
_MOST_LAYOUTS = 200


class Guide:
    """A guide forecasts a session's layouts, recalibrated on what the session has measured."""

    def __init__(self, session: Session, target: Target, gpus: int) -> None:
        """Raises `InputError` if the estimator cannot model this server."""
        self._session, self._target, self._gpus = session, target, gpus
        self._server = server = ModelledServer(session, target)
        self._command, run = server.command, points.server_of(target)
        self._space = search_space(self._command, gpus)
        self._estimator = Estimator(
            system_named(server.system), server.framework, fresh=server.observations()
        )
        self._fitting: dict[Layout, bool] = {}
        leader = server.leader()
        self._lead: Params = {n: self._command.baseline_value(n) for n in self._space.choices}
        if leader and (its := self._lead | self._command.changes(leader.params)) in self._space:
            self._lead = its
        case = server.case(self._lead)
        self.forecast = Forecast(
            id=session.forecast.id if session.forecast else 0,
            subject=wording.subject(run.model, case, gpus),
            objective=run.objective if run.objective in _ESTIMATED_OBJECTIVES else "tok_s_per_gpu",
            limits_ms=_as_limits_on_means(run.limits_ms),
            is_open_loop=run.traffic.is_open_loop,
            notes=wording.notes(self._estimator, case, case.layout.draft_tokens),
        )
        if self.forecast.objective != run.objective:
            self.forecast.notes.append(f"{run.objective} is not estimated; this ranks by tok/s/GPU")
        # The baseline has run, or will before anything else does.
        self._is_credible = self._fits(self._lead if leader else {})
        if not self._is_credible and leader:
            self.forecast.notes.append(
                "what has run should not have fitted, so nothing is discarded; check --weights"
            )
        self.forecast.options = options.ranked(self.forecast, self._survey())

    def allows(self, params: Params) -> bool:
        """Returns False only for settings that a credible forecast says do not fit in memory."""
        return not self._is_credible or self._fits(params)

    def promising(self) -> list[tuple[Params, str]]:
        """Returns the untried layouts that may beat the leader, best first, with the reasons."""
        trials = [t for t in self._session.trials_of(self._target) if t.origin == "measured"]
        tried = {layout_flags.layout_of(self._command, trial.params) for trial in trials}
        lead, forecast, found = self._option(self._lead), self.forecast, []
        for option in [each for each in forecast.options if each.is_worth_a_launch]:
            layout, point = (
                layout_flags.layout_of(self._command, option.params),
                options.best_point(forecast, option),
            )
            is_new = all(_parallel_part(layout) != _parallel_part(other) for other in tried)
            is_hopeful = options.is_within_reach if is_new else options.is_clearly_better
            if layout not in tried and is_hopeful(forecast, option, lead):
                figure = wording.figure_text(option, point, forecast.objective)
                found.append((option.params, f"the estimator's choice, at {figure}"))
        return found

    def _fits(self, params: Params) -> bool:
        case = self._server.case(params)
        if case.layout not in self._fitting:
            try:
                replica, _ = self._estimator.simulator.replicas(case)
                replica.capacity(case.demand.longest_tokens)
                self._fitting[case.layout] = True
            except InputError as error:
                self._fitting[case.layout] = not isinstance(error, DoesNotFitError)
        return self._fitting[case.layout]

    def _survey(self) -> list[PlanOption]:
        """Returns each way of dividing the model, with the scheduling settings that suit it."""
        command, choices = self._command, self._space.choices
        parallel = [
            name for name in choices if command.role_of(name) in layout_flags.PARALLEL_ROLES
        ]
        scheduling = [
            name for name in choices if command.role_of(name) in layout_flags.SCHEDULING_ROLES
        ]
        grid = itertools.product(*(choices[name] for name in parallel))
        starts = (self._lead | dict(zip(parallel, values, strict=True)) for values in grid)
        by_layout = {layout_flags.layout_of(command, p): p for p in filter(self._is_open, starts)}
        found = []
        for start in itertools.islice(by_layout.values(), _MOST_LAYOUTS):
            best = self._option(start)
            for name in scheduling:
                for value in choices[name]:
                    if self._is_open(params := best.params | {name: value}):
                        option = self._option(params)
                        if option.results and options.is_clearly_better(
                            self.forecast, option, best
                        ):
                            best = option
            options.add_trust(self.forecast, best, self._estimator, self._server.case(best.params))
            best.script = [f'{command.deployed(best.params).as_text()} "$@"']
            found.append(best)
        return found or [self._option(self._lead)]

    def _is_open(self, params: Params) -> bool:
        is_closed = self._session.is_closed(self._target.id, self._command.run.framework, params)
        return self._space.is_valid(params) and not is_closed

    def _option(self, params: Params) -> PlanOption:
        def results_of(case: Case) -> list[LoadResult]:
            cases = (replace(case, demand=replace(case.demand, load=load)) for load in loads)
            return [LoadResult(each.demand.load, self._estimator.metrics(each)) for each in cases]

        loads, name = self._command.run.traffic.loads, self._command.describe(params) or "baseline"
        case = self._server.case(params)
        if case.layout.gpus != self._gpus:
            name += f" ({case.layout.gpus} GPU{'s' if case.layout.gpus > 1 else ''})"
        return replace(options.estimated(case, name, results_of), params=params)


def _parallel_part(layout: Layout) -> list[object]:
    return [getattr(layout, role) for role in layout_flags.PARALLEL_ROLES]


def _as_limits_on_means(limits_ms: dict[str, float]) -> dict[str, float]:
    """Returns the limits as limits on means, which are all that is estimated.

    A mean that is past a percentile's limit counts as a failure too.
    """
    found: dict[str, float] = {}
    for metric, limit_ms in limits_ms.items():
        if match := LATENCY.fullmatch(metric):
            mean = f"{match[1].replace('itl', 'tpot')}_mean_ms"
            found[mean] = min(limit_ms, found.get(mean, math.inf))
    return found
