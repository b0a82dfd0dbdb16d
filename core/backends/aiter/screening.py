"""The screening puts a library's list of candidates in order, with one quick timing each.

A vendor's solution numbers say nothing of their speed, and a search has time for only dozens of
the thousands. These timings only choose which candidates are checked and measured first.
"""

import json
import math
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from rocmtune.core.backends.backend import DiscoveryContext
from rocmtune.core.io.display import first_line
from rocmtune.core.kernels.provider import Provider
from rocmtune.core.measure.contracts import Workload
from rocmtune.core.session.records import Params, canonical

Listers = dict[str, Callable[[], Iterable[Params]]]
"""By provider, this holds a function that asks a library for its candidates."""

_SAMPLES = 2


def listed_by(listers: Listers) -> tuple[dict[str, list[Params]], dict[str, str]]:
    """Returns the candidates of each provider that answered, and why each other one did not."""
    offers, failures = {}, {}
    for name, lister in listers.items():
        try:
            offers[name] = list(lister())
        except Exception as error:
            failures[name] = first_line(f"{type(error).__name__}: {error}")
    return offers, failures


def screened(
    context: DiscoveryContext, workload: Workload, offers: Mapping[Provider[Any], Sequence[Params]]
) -> tuple[dict[str, list[Params]], str]:
    """Returns each provider's candidates that ran, fastest first, and a note on how many did."""
    screen, listed, notes = _Screen(context, workload), {}, []
    for provider, points in offers.items():
        times_us, complaint = screen.times_of(provider, points)
        order = sorted((t, index) for index, t in enumerate(times_us) if t < math.inf)
        listed[provider.name] = [points[index] for _, index in order]
        if points:
            cause = f" ({complaint})" if complaint and not order else ""
            notes.append(f"{len(order)} of {len(points)} {provider.name}{cause}")
    return listed, f"{', '.join(notes) or 'no'} kernels run"


class _Screen:
    """The screen times candidates, and keeps each time in a journal that outlives its worker."""

    def __init__(self, context: DiscoveryContext, workload: Workload) -> None:
        self._context, self._workload = context, workload
        self._inputs = context.inputs_of(workload)
        text = context.journal.read_text() if context.journal.exists() else ""
        self._known: dict[str, float] = dict(map(json.loads, text.split("\n")[:-1]))

    def times_of(
        self, provider: Provider[Any], points: Sequence[Params]
    ) -> tuple[list[float], str]:
        times_us, complaint = [], ""
        for params in points:
            key, started_at = f"{provider.name} {canonical(params)}", time.monotonic()
            if key not in self._known:
                self._context.heartbeat()
                self._note(key, math.inf)  # Which stands if the process dies of it.
                try:
                    self._note(key, self._time_us(provider, params))
                except Exception as error:
                    self._leave_if_the_device_is_lost()
                    complaint = complaint or first_line(str(error))
                    if time.monotonic() - started_at > self._context.settings.run_timeout_s:
                        break  # Its build failed, and would again for each of the others.
            times_us.append(self._known[key])
        return times_us, complaint

    def _time_us(self, provider: Provider[Any], params: Params) -> float:
        context = self._context
        kernel = provider.bind(self._workload, params, context.environment)
        call = context.run_once(self._workload, kernel, self._inputs)
        return min(context.timer.sample_us(call) for _ in range(_SAMPLES))

    def _note(self, key: str, time_us: float) -> None:
        self._known[key] = time_us
        with self._context.journal.open("a") as file:
            file.write(json.dumps([key, time_us]) + "\n")

    def _leave_if_the_device_is_lost(self) -> None:
        try:
            self._context.timer.sample_us(lambda: None)
        except Exception:
            os._exit(1)
