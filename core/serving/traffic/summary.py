"""Sums up a traffic file in the few figures that a session stores and the estimator uses."""

import math
from pathlib import Path

from rocmtune.core.serving.traffic import recording
from rocmtune.core.serving.traffic.recording import Recording
from rocmtune.core.session.traffic import LoadShape, TrafficFile

USUAL_OUTPUT_TOKENS = 256
_WIDEST_SPREAD = 0.95


def shape_of_file(path: Path, output_tokens: int = USUAL_OUTPUT_TOKENS) -> LoadShape:
    """Returns the mean lengths and the prefix reuse of a file's requests."""
    return shape_of(recording.read(path, output_tokens))


def shape_of(found: Recording) -> LoadShape:
    inputs, outputs, reusable = found.lengths.T
    # Lengths that are drawn evenly over this spread vary as much as these replies do.
    variation = math.sqrt(3) * outputs.std() / outputs.mean()
    return LoadShape(
        input_tokens=round(inputs.mean(), 1),
        output_tokens=round(outputs.mean(), 1),
        length_spread=round(min(_WIDEST_SPREAD, 2 * variation / (1 + variation)), 2),
        prefix_hit_rate=round(reusable.sum() / inputs.sum(), 4),
        longest_tokens=int((inputs + outputs).max()),
    )


def summary_of(path: Path, found: Recording) -> TrafficFile:
    return TrafficFile(
        path=str(path),
        digest=found.digest,
        requests=len(found.turns),
        shape=shape_of(found),
        is_real_text=all(turn.prompt.is_real_text for turn in found.turns),
        rate=found.rate,
    )
