"""This module defines how a kernel family is described."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

from rocmtune.core.session.records import Cost, Params, Target
from rocmtune.core.session.store import storable

if TYPE_CHECKING:
    from rocmtune.core.kernels.provider import Provider
    from rocmtune.core.measure.contracts import Workload
    from rocmtune.core.measure.reported_times import ExternalTimer


@dataclass
class Family:
    """A family is one operation, such as a GEMM or a softmax, with all its implementations.

    A target of the family is described by a spec, which maps `dtype` and the name of each size and
    option to its value. A plug-in may change `baseline` and `providers`.
    """

    name: str
    workload: Callable[[Params], Workload] | None
    """This builds the workload of a spec, and raises InputError for one that cannot be tuned.

    It is None for a family whose kernels only `external_timer` can run.
    """
    baseline: Provider[Any]
    """This provider runs what is used today. Its one candidate has no parameters."""
    providers: list[Provider[Any]] = field(default_factory=list)
    """These providers offer the candidates that compete with the baseline."""
    _: KW_ONLY
    external_timer: Callable[[Params], ExternalTimer] | None = None
    """This builds the timer of a spec, if something other than our own timer takes the samples."""
    sizes: tuple[str, ...] = ()
    """These are the sizes that a name such as `softmax:M=1,N=4096` must give.

    A family without sizes cannot be named: its targets come from a file or from a backend.
    """
    options: Mapping[str, bool | str] = field(default_factory=dict)
    """These are the other things that a name may give besides `dtype`, with their defaults."""
    label: Callable[[Params], str] | None = None
    """This returns the name that a target is shown by. The default lists its sizes and dtype."""
    cost: Callable[[Params], Cost | None] = lambda spec: None
    """This returns the least that one call computes and moves. Without it, there is no roof."""
    device_count: Callable[[Params], int] = lambda spec: 1
    """This returns the number of devices that one call occupies."""
    normalise: Callable[[Params], tuple[str, Params]] | None = None
    """This returns the family and the spec to store, if a target can be written in several ways."""
    selftest_shapes: Mapping[str, str] = field(default_factory=dict)
    """The self-test tunes these kernel names, and reports each under its key.

    They should be small, with sizes that leave tiles partly empty.
    """

    @property
    def all_providers(self) -> dict[str, Provider[Any]]:
        """Returns the baseline and the other providers, by name."""
        return {provider.name: provider for provider in (self.baseline, *self.providers)}

    def target(self, spec: Params, source: str) -> Target:
        """Returns a new target for the spec. `source` tells the user where the spec came from."""
        family_name, spec = self.normalise(spec) if self.normalise else (self.name, spec)
        return Target(
            family=family_name,
            spec=spec,
            name=self.label(spec) if self.label else self._default_label(spec),
            source=storable(source),
            cost=self.cost(spec),
            device_count=self.device_count(spec),
        )

    def _default_label(self, spec: Params) -> str:
        sizes = "x".join(str(spec[name]) for name in self.sizes)
        return f"{self.name} {sizes} {spec['dtype']}"
