"""Holds what the estimator expects of some configurations, which never ranks with measurements."""

from dataclasses import dataclass, field

from rocmtune.core.session.records import LoadResult, Origin, Params, Record


@dataclass(kw_only=True)
class PlanOption:
    """One configuration of a server, with its estimated results and how far to trust them."""

    name: str
    gpus: int
    params: Params = field(default_factory=dict)
    """These are the server's own flags and variables."""
    servers: int = 1
    """This many servers with those flags stand behind a router."""
    script: list[str] = field(default_factory=list)
    """These lines of shell start the server."""
    origin: Origin = "modelled"
    results: list[LoadResult] = field(default_factory=list)
    refusal: str | None = None
    """Says why the configuration cannot run, if it cannot."""
    band: dict[str, tuple[float, float]] = field(default_factory=dict)
    """Maps each metric to the two factors that turn an estimate into the ends of its error band."""
    origins: dict[str, float] = field(default_factory=dict)
    """Maps each origin of kernel times to its share of the kernels' total time."""
    unvalidated: list[str] = field(default_factory=list)
    weight_bytes: float | None = None
    """This is the size of the weights on each GPU."""
    is_worth_a_launch: bool = False


@dataclass(kw_only=True)
class Forecast(Record):
    """The estimator's ranked configurations for one model, machine and load."""

    TABLE = "forecast"

    subject: str
    """Names the model, the hardware, the framework and the load."""
    objective: str = "tok_s_per_gpu"
    limits_ms: dict[str, float] = field(default_factory=dict)
    is_open_loop: bool = False
    options: list[PlanOption] = field(default_factory=list)
    """The most promising option comes first."""
    notes: list[str] = field(default_factory=list)
