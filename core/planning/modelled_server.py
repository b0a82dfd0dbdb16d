"""This module translates a server session into the estimator's terms."""

from dataclasses import replace
from functools import cached_property

from rocmtune.core.errors import InputError
from rocmtune.core.estimate import system
from rocmtune.core.estimate.architecture import architecture_of
from rocmtune.core.estimate.deployment import Demand, framework_named
from rocmtune.core.estimate.simulator import METRICS, Case, Observation
from rocmtune.core.estimate.speculation import chance_of
from rocmtune.core.serving import layout_flags
from rocmtune.core.serving.command import ServerCommand
from rocmtune.core.session import points, ranking, store
from rocmtune.core.session.points import Point
from rocmtune.core.session.records import Params, Target, Trial
from rocmtune.core.session.state import Session
from rocmtune.core.session.traffic import LoadShape


class ModelledServer:
    """A modelled server gives a session's model, load and results as the estimator takes them."""

    def __init__(self, session: Session, target: Target) -> None:
        """Raises `InputError` if the estimator cannot model this server."""
        self._session, self._target = session, target
        run, environment = points.server_of(target), session.run.environment
        self.command = ServerCommand(run)
        self.framework = framework_named(run.framework)
        self.measured_on = system.name_of(environment) if environment else None
        if (name := session.settings.system or self.measured_on) is None:
            raise InputError(f"name the GPU to model with --system: {', '.join(system.NAMES)}")
        self.system = system.system_named(name, with_probe=False).name
        if run.traits.config is None:
            raise InputError(f"the estimator needs the config.json of {run.model}, which is unread")
        quantisation = str(self.command.baseline_value("--quantization"))
        weights = session.settings.weights or ("fp8" if "fp8" in quantisation else None)
        self.model = architecture_of(run.traits.config, weights)
        if not self._is_modelled({}):
            raise InputError("of speculative decoding, the estimator models only MTP and EAGLE")
        self._check_the_context()

    def _check_the_context(self) -> None:
        traffic, limit = self.command.run.traffic, self.command.by_role({}).get("context")
        longest = traffic.shape.longest_tokens
        if isinstance(limit, int) and 0 < limit < longest:
            raise InputError(f"the command's context of {limit} cannot hold {longest} tokens")

    def case(self, params: Params) -> Case:
        layout = layout_flags.layout_of(self.command, params)
        return Case(self.model, self.system, self.framework, layout, self._demand)

    def leader(self) -> Trial | None:
        """Returns the best trial, other than those that speculate by a method with no model."""
        ranked = ranking.leaderboard_of(self._session, self._target).ranked
        return next((trial for trial in ranked if self._is_modelled(trial.params)), None)

    def observations(self) -> list[Observation]:
        """Returns the results of trials that differ from the leader only in what is modelled."""
        session, leader, found = self._session, self.leader(), []
        wanted = layout_flags.unmodelled(self.command, leader.params) if leader else None
        source = store.storable(str(session.folder.resolve()))
        for trial in session.trials_of(self._target):
            if (
                trial.origin == "measured"
                and layout_flags.unmodelled(self.command, trial.params) == wanted
            ):
                case = self.case(trial.params)
                found += [
                    Observation(
                        _as_measured(case, point),
                        tuple(point.metrics.get(metric) for metric in METRICS),
                        source,
                    )
                    for point in points.points_of(session, trial)
                    if not point.is_disturbed
                ]
        return found

    def _is_modelled(self, params: Params) -> bool:
        return layout_flags.draft_tokens_of(self.command, params) is not None

    @cached_property
    def _demand(self) -> Demand:
        traffic = self.command.run.traffic
        counted = (
            result.metrics.get("input_tokens_mean")
            for launch in self._session.launches.values()
            for result in launch.results
        )
        # The server's own count is better than one that is made from a text's length.
        prompt = next(filter(None, counted), None) if traffic.is_real_text else None
        return replace(
            demand_of(traffic.shape, prompt),
            load=traffic.loads[0],
            is_rate=traffic.is_open_loop,
            requests_per_stream=traffic.requests_per_stream,
            duration_s=traffic.duration_s,
        )


def demand_of(shape: LoadShape, input_tokens: float | None = None) -> Demand:
    """Returns one stream of requests of this shape. `input_tokens` replaces its mean prompt."""
    if (prompt := input_tokens or shape.input_tokens) is None:
        raise InputError("a prompt file's length is known only from a launch; give input_tokens")
    return Demand(
        max(1, prompt),
        max(1, shape.output_tokens),
        1,
        length_spread=shape.length_spread,
        prefix_hit_rate=shape.prefix_hit_rate,
        longest_request_tokens=shape.longest_tokens,
    )


def _as_measured(case: Case, point: Point) -> Case:
    """Returns the case at a point's load, with the hits and drafts that its server counted."""
    demand, depth = replace(case.demand, load=point.load), case.layout.draft_tokens
    # The estimator works out by itself what one server's replicas lose of the hits.
    if (hit_rate := point.metrics.get("prefix_hit_rate")) is not None and case.layout.dp == 1:
        demand = replace(demand, prefix_hit_rate=hit_rate)
    if (acceptance := point.metrics.get("draft_acceptance_rate")) is not None and depth:
        demand = replace(demand, draft_chance=chance_of(acceptance, depth))
    return replace(case, demand=demand)
