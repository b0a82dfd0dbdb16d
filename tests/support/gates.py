"""Helpers for accuracy gates: a file of questions, and scores without a server."""

import json
import statistics
from pathlib import Path

from rocmtune.core.session.accuracy import Score


def sums(count=1000, name="sums.jsonl"):
    """Writes questions that the faulty server can answer, and returns the file's name."""
    entries = ({"question": f"What is {n} + 7?", "answer": n + 7} for n in range(count))
    Path(name).write_text("".join(json.dumps(each) + "\n" for each in entries))
    return name


def score_on(gate, lost=0, gained=0):
    """The baseline is right on the first 80%. This server loses and gains that many questions."""
    known = gate.count * 4 // 5
    outcomes = {str(n): float(lost <= n < known + gained) for n in range(gate.count)}
    return Score(
        value=statistics.fmean(outcomes.values()), outcomes=outcomes, gate_digest=gate.digest
    )
