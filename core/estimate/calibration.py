"""This module holds the fitted constants of each GPU and framework, and their known errors."""

import functools
from importlib import resources

from pydantic import BaseModel, ConfigDict

from rocmtune.core.estimate.kernel_model import Constants
from rocmtune.core.estimate.replica import shares_experts
from rocmtune.core.estimate.simulator import Case
from rocmtune.core.estimate.system import GPUS_IN_A_NODE

FORMAT_VERSION = 1
ANY = "*"
COVERAGE = 0.8
# No published run has more streams than this on one replica.
_MOST_STREAMS = 256
ADVANCED_LAYOUTS = {"disaggregated", "pp", "ep", "dp-attention", "speculation", "several nodes"}
"""Independent replicas are not among these, since each of them is a layout that was measured."""

Band = dict[str, tuple[float, float]]
"""A band gives, by metric, the lowest and highest usual ratio of measurement to estimate."""


class Calibration(BaseModel):
    """A calibration is the result of a fit: its constants, what they cover, and their errors."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format_version: int = FORMAT_VERSION
    credit: str = ""
    constants: dict[str, Constants]
    """The keys are `gpu/framework`, where either may be `ANY`."""
    models: dict[str, list[str]] = {}
    """These are the outlines of the models that each pair was measured with."""
    features: list[str] = []
    """Some measured run had each of these features; see `features_of`."""
    band_of_known_models: Band = {}
    band_of_other_models: Band = {}

    def constants_for(self, gpu: str, framework: str) -> Constants:
        """Returns the constants of a GPU and a framework.

        A pair with no data gets the pooled values, shifted for its GPU and for its framework.
        """
        if own := self.constants.get(key_of(gpu, framework)):
            return own
        pooled = self.constants[key_of(ANY, ANY)]
        halves = (self.constants.get(k, pooled) for k in (key_of(gpu, ANY), key_of(ANY, framework)))
        vectors = zip(*(each.as_vector() for each in (pooled, *halves)), strict=True)
        return Constants.of_vector([first + second - both for both, first, second in vectors])

    def knows(self, case: Case) -> bool:
        """Returns whether the case's model was measured on its GPU and framework."""
        return case.model.outline in self.models.get(key_of(*case.pair), ())


def features_of(case: Case) -> list[str]:
    """Returns what must have been measured for the case's estimate to count as validated."""
    layout = case.layout
    gpus_of_a_server = layout.gpus // layout.servers
    features = {
        "disaggregated": layout.prefill is not None,
        "pp": layout.pp > 1,
        "ep": layout.ep,
        "dp-attention": not layout.prefill and shares_experts(case.model, case.framework, layout),
        "speculation": layout.draft_tokens > 0,
        "several nodes": gpus_of_a_server > GPUS_IN_A_NODE,
        **dict.fromkeys(case.model.kinds_of_attention, True),
        "prefix reuse": case.demand.prefix_hit_rate > 0,
        f"{case.model.dtype} weights": True,
        f"{case.framework.name} on {case.system}": True,
        "large batches": case.demand.load > _MOST_STREAMS * layout.replicas,
        "request rates": case.demand.is_rate,
        "steady state": case.demand.requests_per_stream is None,
    }
    return [name for name, is_used in features.items() if is_used]


def key_of(gpu: str, framework: str) -> str:
    return f"{gpu}/{framework}"


@functools.cache
def shipped() -> Calibration:
    """Returns the calibration that comes with rocmtune."""
    text = resources.files(__package__).joinpath("calibration.json").read_text()
    return Calibration.model_validate_json(text)
