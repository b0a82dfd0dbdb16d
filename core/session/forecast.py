"""What the estimator expects of some configurations. It is never ranked with a measurement."""

from dataclasses import dataclass, field

from rocmtune.core.session.records import LoadResult, Origin, Params, Record


@dataclass(kw_only=True)
class PlanOption:
    name: str
    gpus: int
    params: Params = field(default_factory=dict)
    """The server's own flags and variables."""
    script: list[str] = field(default_factory=list)
    """The lines of shell that start it."""
    origin: Origin = "modelled"
    results: list[LoadResult] = field(default_factory=list)
    refusal: str | None = None
    """Why it cannot run."""
    band: dict[str, tuple[float, float]] = field(default_factory=dict)
    """By metric, what to multiply an estimate by for the two ends of its error band."""
    origins: dict[str, float] = field(default_factory=dict)
    """Each origin's share of its kernels' time."""
    unvalidated: list[str] = field(default_factory=list)
    weight_bytes: float | None = None
    """On each GPU."""
    is_worth_a_launch: bool = False


@dataclass(kw_only=True)
class Forecast(Record):
    TABLE = "forecast"

    subject: str
    """The model, the hardware, the framework and the load."""
    objective: str = "tok_s_per_gpu"
    limits_ms: dict[str, float] = field(default_factory=dict)
    is_open_loop: bool = False
    options: list[PlanOption] = field(default_factory=list)
    """The most promising first."""
    notes: list[str] = field(default_factory=list)
