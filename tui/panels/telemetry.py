"""This module holds the panel of sensor readings."""

from collections.abc import Sequence

from rocmtune.core.io.display import UNKNOWN
from rocmtune.core.session.records import Metrics, Reading
from rocmtune.core.session.state import Session
from rocmtune.tui.panels.state import SessionState
from rocmtune.tui.text import Piece, bar, sparkline
from rocmtune.tui.widgets.panel import Panel
from rocmtune.tui.widgets.table import Column, Table

_GIB = 1 << 30
_GAUGE_WIDTH, _LEAST_HISTORY, _ROOM_WITHOUT_HISTORIES = 8, 8, 125
_FULL_SCALE_C = 110
_MOST_OF_THE_SCREEN = 0.25
_BRIEF_WIDTH = 18


class TelemetryPanel(Table, Panel[SessionState]):
    """This panel shows each GPU's readings with their history, or in brief if rows are few."""

    ID = "telemetry"
    TITLE = "Telemetry"
    FOLLOWS_THE_CURSOR = False
    GAP = 1

    def __init__(self) -> None:
        super().__init__(has_header=False)

    def show(self, state: SessionState) -> None:
        session = state.session
        environment = session.run.environment
        ours = [device.index for device in environment.devices] if environment else []
        indices = ours + sorted(
            i for i, known in session.readings.items() if known and i not in ours
        )
        room = int(self.screen.size.height * _MOST_OF_THE_SCREEN) - 2
        is_brief = 0 < room < len(indices) and not self.is_maximized
        remarks = list({readings[-1].source for readings in session.readings.values() if readings})
        if not session.engine_pid:
            remarks.append("last recorded")
        if is_brief:
            remarks.append(f"{self.number} then f shows more")
        self.set_title(f"{self.TITLE} ({', '.join(remarks)})" if remarks else self.TITLE)
        if is_brief:
            self._show_several_to_a_line(session, indices, ours)
        else:
            self._show_one_to_a_line(session, indices, ours)
        self.styles.height = (
            "1fr" if self.is_maximized else self.gutter.height + max(1, len(self.ids))
        )

    def _show_several_to_a_line(
        self, session: Session, indices: list[int], ours: list[int]
    ) -> None:
        across = max(1, (self.size.width - 1) // (_BRIEF_WIDTH + 1))

        def cell_of(index: int) -> Piece:
            reading = session.readings[index][-1] if session.readings[index] else None
            now, (trouble, tone) = reading.metrics if reading else {}, _trouble(reading)
            values = (("%", "utilisation_percent"), ("W", "power_w"), ("°C", "temperature_c"))
            figures = " ".join(f"{_value(now, *each):>4}" for each in values)
            if trouble:
                return f"{index}!{figures}", tone
            return f"{index}:{figures}", "plain" if index in ours else "faint"

        self.set_rows(
            [Column("", _BRIEF_WIDTH)] * across,
            range(0, len(indices), across),
            lambda first: [cell_of(index) for index in indices[first : first + across]],
        )

    def _show_one_to_a_line(self, session: Session, indices: list[int], ours: list[int]) -> None:
        environment = session.run.environment
        is_a_cpu = environment is not None and environment.kind == "cpu"
        history = max(_LEAST_HISTORY, (self.size.width - _ROOM_WITHOUT_HISTORIES) // 3)
        columns = [
            Column("name", 5),
            Column("busy", _GAUGE_WIDTH, spare=1),
            Column("busy", 9, True),
            Column("busy", history, spare=3),
            Column("power", _GAUGE_WIDTH, spare=5),
            Column("power", 11, True),
            Column("power", history, spare=8),
            Column("temperature", 5, True),
            Column("temperature", history, spare=9),
            Column("memory", _GAUGE_WIDTH, spare=6),
            Column("memory", 13, True),
            Column("clock", 8, True, spare=2),
            Column("memory clock", 12, True, spare=7),
            Column("trouble"),
        ]

        def cells_of(index: int) -> list[Piece]:
            readings = list(session.readings[index])[-history:]
            now = readings[-1].metrics if readings else {}
            name = readings[-1].name if readings else "CPU" if is_a_cpu else f"GPU {index}"
            cap_w, memory_bytes = now.get("power_cap_w"), now.get("memory_total_bytes")
            return [
                (name, "strong" if index in ours else "faint"),
                (_gauge(now, "utilisation_percent", 100), "primary"),
                (_value(now, "% busy", "utilisation_percent"), "plain"),
                (_history(readings, "utilisation_percent", 100), "primary"),
                (_gauge(now, "power_w", cap_w), "accent"),
                (_value(now, " W", "power_w", "power_cap_w"), "plain"),
                (_history(readings, "power_w", cap_w), "accent"),
                (_value(now, "°C", "temperature_c"), "plain"),
                (_history(readings, "temperature_c", _FULL_SCALE_C), "warning"),
                (_gauge(now, "memory_used_bytes", memory_bytes), "success"),
                (_value(now, " GiB", "memory_used_bytes", "memory_total_bytes", _GIB), "plain"),
                (_value(now, " MHz", "clock_mhz"), "plain"),
                (_value(now, " MHz mem", "memory_clock_mhz"), "plain"),
                _trouble(readings[-1] if readings else None),
            ]

        self.set_rows(columns, indices, cells_of)


def _gauge(metrics: Metrics, name: str, full_scale: float | None) -> str:
    return bar(metrics[name] / full_scale, _GAUGE_WIDTH) if name in metrics and full_scale else ""


def _value(metrics: Metrics, unit: str, name: str, limit: str = "", scale: float = 1) -> str:
    if name not in metrics:
        return f"{UNKNOWN}{unit}"
    of_limit = f"/{metrics[limit] / scale:.0f}" if limit in metrics else ""
    return f"{metrics[name] / scale:.{int(scale > 1)}f}{of_limit}{unit}"


def _history(readings: Sequence[Reading], name: str, full_scale: float | None) -> str:
    values = [reading.metrics.get(name) for reading in readings]
    return sparkline(values, 0, full_scale or max(filter(None, values), default=1))


def _trouble(reading: Reading | None) -> Piece:
    if reading is None:
        return "", "plain"
    is_hot = reading.metrics.get("heat_throttle_percent", 0) > 0
    is_capped = reading.metrics.get("power_throttle_percent", 0) > 0
    words = [reading.disturbance or ("throttled: heat" if is_hot else "")]
    if is_capped:
        words.append("power cap")
    if others := reading.other_processes:
        words.append(f"{len(others)} other: {', '.join(others)}")
    return "; ".join(filter(None, words)), "error" if reading.disturbance else "warning"
