"""The operator's own serving results, on their way into the performance database and out of it."""

import functools
from collections.abc import Sequence
from pathlib import Path

from pydantic import TypeAdapter

from rocmtune.core.estimate.architecture import Architecture
from rocmtune.core.estimate.database import ServingRow
from rocmtune.core.estimate.deployment import Demand, Layout, framework_named
from rocmtune.core.estimate.simulator import Case, Observation
from rocmtune.core.inputs.model_config import ModelConfig
from rocmtune.core.session import store

_LAYOUTS, _DEMANDS = TypeAdapter(Layout), TypeAdapter(Demand)


def row_of(observation: Observation, software: str, source: Path) -> ServingRow:
    case, (output_tok_s, tpot_ms, ttft_ms) = observation.case, observation.measured
    return ServingRow(
        hardware=case.system,
        stack=case.framework.name,
        software=software,
        source=store.storable(str(source.resolve())),
        model_config=case.model.config.text,
        weights=case.model.weights or "",
        layout=_LAYOUTS.dump_json(case.layout).decode(),
        demand=_DEMANDS.dump_json(case.demand).decode(),
        output_tok_s=output_tok_s,
        tpot_mean_ms=tpot_ms,
        ttft_mean_ms=ttft_ms,
    )


def observations_in(rows: Sequence[ServingRow], framework: str) -> list[Observation]:
    """From rows that are newest first: those of the framework's latest release."""
    own = [row for row in rows if row.stack == framework]
    return [
        Observation(
            Case(
                architecture_of(row.model_config, row.weights or None),
                row.hardware,
                framework_named(framework),
                _LAYOUTS.validate_json(row.layout),
                _DEMANDS.validate_json(row.demand),
            ),
            (row.output_tok_s, row.tpot_mean_ms, row.ttft_mean_ms),
            row.source,
        )
        for row in own
        if row.software == own[0].software
    ]


@functools.lru_cache(maxsize=32)
def architecture_of(config_text: str, weights: str | None) -> Architecture:
    return Architecture(ModelConfig("the model's config", config_text), weights)
