"""One line of sensor readings per device."""

from rocmtune.core.formats.display import UNKNOWN
from rocmtune.core.session.records import Metrics
from rocmtune.core.session.state import Session
from rocmtune.tui.table import Column, Table
from rocmtune.tui.text import Piece, bar

_COLUMNS = [Column("", width) for width in (5, 18, 9, 13, 5, 15)] + [Column("")]
_SPARKS = "▁▂▃▄▅▆▇█"
_GIB = 1 << 30


class TelemetryPanel(Table):
    def __init__(self) -> None:
        super().__init__(id="telemetry", title="1 Telemetry", has_header=False)

    def show(self, session: Session) -> None:
        environment = session.run.environment
        indices = [device.index for device in environment.devices] if environment else []
        is_cpu = environment is not None and environment.kind == "cpu"
        self.border_title = "1 Telemetry" + ("" if session.engine_pid else " (last recorded)")
        self.styles.height = 1 + max(1, len(indices))
        history_width = self.size.width - sum((column.width or 0) + 1 for column in _COLUMNS) - 1

        def cells_of(index: int) -> list[Piece]:
            history = [reading.metrics for reading in session.readings[index]]
            now = history[-1] if history else {}
            busy = now.get("utilisation_percent")
            return [
                ("CPU" if is_cpu else f"GPU {index}", "strong"),
                (
                    f"busy {UNKNOWN}"
                    if busy is None
                    else f"{bar(busy / 100, 8)} {busy:3.0f}% busy",
                    "plain",
                ),
                (_reading(now, "MHz", "clock_mhz"), "plain"),
                (_reading(now, "W", "power_w", "power_cap_w"), "plain"),
                (_reading(now, "°C", "temperature_c").replace(" ", ""), "plain"),
                (_reading(now, "GiB", "memory_used_bytes", "memory_total_bytes", _GIB), "plain"),
                ("".join(map(_spark, history[-max(history_width, 1) :])), "primary"),
            ]

        self.set_rows(_COLUMNS, indices, cells_of)


def _reading(metrics: Metrics, unit: str, name: str, limit: str = "", scale: float = 1) -> str:
    if name not in metrics:
        return f"{UNKNOWN} {unit}"
    of_limit = f"/{metrics[limit] / scale:.0f}" if limit in metrics else ""
    return f"{metrics[name] / scale:.{int(scale > 1)}f}{of_limit} {unit}"


def _spark(metrics: Metrics) -> str:
    if "utilisation_percent" not in metrics:
        return " "
    return _SPARKS[min(int(metrics["utilisation_percent"] / 100 * len(_SPARKS)), len(_SPARKS) - 1)]
