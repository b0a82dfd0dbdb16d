"""The lines on top: what is running, how far it is, and what has been gained."""

from textual.widgets import Static

from rocmtune.core.client.delivery import is_read_only
from rocmtune.core.io.display import first_line
from rocmtune.core.reports.outlook import clock_text, progress_of
from rocmtune.core.session import points
from rocmtune.core.session.ranking import Leaderboard, LeaderboardCache
from rocmtune.core.session.state import Session
from rocmtune.core.session.summary import hardware_text, stack_text
from rocmtune.core.tuning.kernels.view import Overview
from rocmtune.core.tuning.optimize import wording
from rocmtune.core.tuning.server import budget, descriptions
from rocmtune.tui.text import Piece, styled, tone_of


class Headline(Static):
    DEFAULT_CSS = "Headline { text-wrap: nowrap; text-overflow: ellipsis; }"

    _shown: object = None

    def _set(self, session: Session, *pieces: Piece) -> None:
        state: list[Piece] = [(f" {session.state.upper()} ", tone_of(session.state))]
        state += [(" READ-ONLY ", "warning")] * is_read_only()
        if (showing := (state, pieces, self.app.theme)) != self._shown:
            self._shown = showing
            self.update(styled(self.app.current_theme, *state, *pieces), layout=False)

    def show(self, session: Session, overview: Overview) -> None:
        run, summary, projection = session.run, overview.summary, overview.projection
        self.styles.height = 3 if projection else 2
        progress = summary.progress_text()
        cache = ", warm cache" if session.settings.cache == "warm" else ""
        self._set(
            session,
            (f" {progress}, {clock_text(session, overview.progress)}  ", "plain"),
            (f"{hardware_text(run.environment)}{stack_text(run.environment)}{cache}", "strong"),
            (f"  {', '.join(run.inputs)}\n ", "faint"),
            *_notice(session),
            (summary.verdict_text(), "plain"),
            (f"\n {projection}" if projection else "", "plain"),
        )

    def show_server(
        self, session: Session, standings: LeaderboardCache, standing: Leaderboard
    ) -> None:
        target = standing.target
        self.styles.height = 3
        progress = descriptions.progress_text(session, standing)
        hardware = hardware_text(session.run.environment) * points.has_command(target)
        limits, noise = points.server_of(target).limits_text, budget.noise_text(session, target)
        has_launched = any(launch.state == "complete" for launch in session.launches.values())
        outlook = noise if has_launched else budget.Budget.of(session, target).text()
        activity = descriptions.activity_text(session)
        self._set(
            session,
            (f" {progress}, {clock_text(session, progress_of(session, standings))}  ", "plain"),
            (hardware, "strong"),
            (f"  {target.name}  {limits}\n ", "faint"),
            *_notice(session),
            (
                descriptions.outcome_text(session, standing),
                "error" if target.failure else tone_of(standing.outcome),
            ),
            (f"  {outlook}" if outlook and activity else "", "faint"),
            (f"\n {activity or outlook or ''}", "plain" if activity else "faint"),
        )

    def show_phases(self, session: Session) -> None:
        target, is_proven = session.server_target, wording.verdict_of(session) is not None
        shortage = wording.shortage_text(session)
        self.styles.height = 3 if shortage else 2
        self._set(
            session,
            (f" {clock_text(session, None)}  ", "plain"),
            (hardware_text(session.run.environment), "strong"),
            (f"  {target and target.name}\n ", "faint"),
            *_notice(session),
            (wording.outcome_text(session), "success" if is_proven else "plain"),
            (f"\n {shortage}" if shortage else "", "warning"),
        )


def _notice(session: Session) -> list[Piece]:
    run = session.run
    if problem := run.failure or run.refusal:
        return [(f"{first_line(problem)}  ", "error")]
    if session.state == "paused":
        return [("p resumes.  ", "warning")]
    if session.state == "stopped":
        if run.ending == "held":
            return [(f"h resumes {session.paused_work()}.  ", "warning")]
        hint = "p carries on." if run.ending else "The engine is gone; p restarts it."
        return [(f"{hint}  ", "warning")]
    return []
