"""Which screen shows what. Each is imported when needed, so that the console starts sooner."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rocmtune.core.engine.launch import TuneRequest
    from rocmtune.core.planning.plan import PlanRequest
    from rocmtune.core.session.forecast import Forecast
    from rocmtune.core.session.state import Session
    from rocmtune.tui.panel_screen import PanelScreen


def home(defaults: TuneRequest) -> PanelScreen:
    from rocmtune.tui.home_screen import HomeScreen

    return HomeScreen(defaults)


def of_a_plan(forecast: Forecast, request: PlanRequest | None = None) -> PanelScreen:
    from rocmtune.tui.plan_screen import PlanScreen

    return PlanScreen(forecast, request)


def of_a_session(session: Session) -> PanelScreen:
    if session.forecast and session.settings.evaluation == "model":
        return of_a_plan(session.forecast)
    if session.phases:
        from rocmtune.tui.phases_screen import PhasesScreen

        return PhasesScreen(session)
    if target := session.server_target:
        from rocmtune.tui.server_screen import ServerScreen

        return ServerScreen(session, target)
    from rocmtune.tui.session_screen import SessionScreen

    return SessionScreen(session)
