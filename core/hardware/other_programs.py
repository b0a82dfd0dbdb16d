"""Whether others compete for the CPU, which can slow a threaded baseline a hundredfold."""

import contextlib

import psutil

_BUSY_SHARE = 0.25
# The kernel counts in hundredths of a second, so a shorter span says little.
_SHORTEST_SPAN_S = 1.0


class OtherPrograms:
    def __init__(self) -> None:
        self._before = _cpu_times_s()
        self._were_busy = False

    def kept_the_cpu_busy(self) -> bool:
        """Since this was last asked."""
        now = _cpu_times_s()
        whole_s, theirs_s = (
            after - before for after, before in zip(now, self._before, strict=True)
        )
        if whole_s >= _SHORTEST_SPAN_S:
            self._before, self._were_busy = now, theirs_s > _BUSY_SHARE * whole_s
        return self._were_busy


def _cpu_times_s() -> tuple[float, float]:
    """Of all cores, idle or not; and of what is neither this process nor its descendants."""
    times, us, ours_s = psutil.cpu_times(), psutil.Process(), 0.0
    for process in (us, *us.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            ours_s += sum(process.cpu_times()[:4])
    busy_s = times.user + times.nice + times.system + times.steal
    return busy_s + times.idle + times.iowait, busy_s - ours_s
