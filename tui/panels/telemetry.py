"""This module holds the panel of sensor readings."""

from collections.abc import Sequence

from rocmtune.core.io.display import UNKNOWN
from rocmtune.core.session.records import Metrics, Reading
from rocmtune.core.session.state import Session
from rocmtune.tui.panels.state import SessionState
from rocmtune.tui.text import Piece
from rocmtune.tui.widgets.panel import Panel
from rocmtune.tui.widgets.table import Column, Table

_SPARKS = "▁▂▃▄▅▆▇█"
_GIB = 1 << 30
_ROOM_FOR_EVERYTHING = 140
_FULL_SCALE_C = 110
_MOST_OF_THE_SCREEN = 0.2
_BRIEF_WIDTH = 18


class TelemetryPanel(Table, Panel[SessionState]):
    """This panel shows each GPU's readings with their history, or in brief if rows are few."""

    ID = "telemetry"
    TITLE = "Telemetry"
    FOLLOWS_THE_CURSOR = False

    def __init__(self) -> None:
        super().__init__(has_header=False)

    def show(self, state: SessionState) -> None:
        session = state.session
        environment = session.run.environment
        ours = [device.index for device in environment.devices] if environment else []
        indices = ours + sorted(
            i for i, known in session.readings.items() if known and i not in ours
        )
        room = int(self.screen.size.height * _MOST_OF_THE_SCREEN) - 1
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
        self.styles.height = "1fr" if self.is_maximized else 1 + max(1, len(self.ids))

    def _show_several_to_a_line(
        self, session: Session, indices: list[int], ours: list[int]
    ) -> None:
        across = max(1, (self.size.width - 2) // (_BRIEF_WIDTH + 1))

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
        is_wide = self.size.width >= _ROOM_FOR_EVERYTHING
        spark = (self.size.width - 95) // 3 if is_wide else max(6, self.size.width - 74)
        widths = [5, spark, 9, 8, 11, 5, 13] + ([] if not is_wide else [13, spark, spark])
        order = [0, 1, 2, 3, 7, 8, 4, 9, 5, 6] if is_wide else list(range(7))

        def cells_of(index: int) -> list[Piece]:
            readings = list(session.readings[index])[-spark:]
            now = readings[-1].metrics if readings else {}
            name = (
                readings[-1].name
                if readings
                else "CPU"
                if environment and environment.kind == "cpu"
                else f"GPU {index}"
            )
            cells: list[Piece] = [
                (name, "strong" if index in ours else "faint"),
                (_history(readings, "utilisation_percent", 100), "primary"),
                (_value(now, "% busy", "utilisation_percent"), "plain"),
                (_value(now, " MHz", "clock_mhz"), "plain"),
                (_value(now, " W", "power_w", "power_cap_w"), "plain"),
                (_value(now, "°C", "temperature_c"), "plain"),
                (_value(now, " GiB", "memory_used_bytes", "memory_total_bytes", _GIB), "plain"),
                (_value(now, " MHz mem", "memory_clock_mhz"), "plain"),
                (_history(readings, "power_w", now.get("power_cap_w")), "accent"),
                (_history(readings, "temperature_c", _FULL_SCALE_C), "warning"),
            ]
            return [*(cells[i] for i in order), _trouble(readings[-1] if readings else None)]

        columns = [Column("", widths[i], is_number=i > 0) for i in order]
        self.set_rows([*columns, Column("")], indices, cells_of)


def _value(metrics: Metrics, unit: str, name: str, limit: str = "", scale: float = 1) -> str:
    if name not in metrics:
        return f"{UNKNOWN}{unit}"
    of_limit = f"/{metrics[limit] / scale:.0f}" if limit in metrics else ""
    return f"{metrics[name] / scale:.{int(scale > 1)}f}{of_limit}{unit}"


def _history(readings: Sequence[Reading], name: str, full_scale: float | None) -> str:
    values = [reading.metrics.get(name) for reading in readings]
    top = full_scale or max(filter(None, values), default=1)
    last = len(_SPARKS) - 1
    return "".join(
        " " if v is None else _SPARKS[max(0, min(int(v / top * len(_SPARKS)), last))]
        for v in values
    )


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
