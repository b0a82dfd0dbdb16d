"""Tells the operator of a new best, a streak of failures and the end, if $ROCMTUNE_NOTIFY is set.

Its addresses hold tokens. They stay in the environment, and no message quotes more than a scheme.
"""

import logging
import os
import queue
import threading
from typing import TYPE_CHECKING

from rocmtune.core.errors import InputError
from rocmtune.core.io.display import first_line
from rocmtune.core.secrets import NOTIFY_VARIABLE, scrubbed
from rocmtune.core.serving import reports
from rocmtune.core.session import points, ranking
from rocmtune.core.session.state import Session
from rocmtune.core.session.store import Writer
from rocmtune.core.session.summary import summarise
from rocmtune.core.tuning.optimize import wording

if TYPE_CHECKING:
    from apprise import Apprise

_STREAK = 3
_STREAK_FOR_KERNELS = 20
_LAST_WAIT_S = 15
NOT_DELIVERED = f"a notification was not delivered; `rocmtune notify` tests ${NOTIFY_VARIABLE}"


def channels() -> "Apprise | None":
    addresses = os.environ.get(NOTIFY_VARIABLE, "").split()
    if not addresses:
        return None
    import apprise

    # Its messages quote the addresses.
    for name in ("apprise", "urllib3"):
        logging.getLogger(name).propagate = False
        logging.getLogger(name).addHandler(logging.NullHandler())
    found = apprise.Apprise()
    for number, address in enumerate(addresses, start=1):
        if not found.add(address):
            raise InputError(
                f"address {number} of ${NOTIFY_VARIABLE} is not one that Apprise knows, such as "
                "ntfys://topic, slack://…, discord://…, tgram://… or jsons://host/path"
            )
    return found


def send(to: "Apprise", title: str, text: str) -> bool:
    import apprise

    return bool(to.notify(title=title, body=text, body_format=apprise.NotifyFormat.TEXT))


class Notifier:
    """Watches the session, and sends from a thread, so that a slow service delays nothing."""

    def __init__(self, writer: Writer) -> None:
        self._writer, self._session = writer, writer.session
        self._channels = channels()
        self._outbox: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._has_failed = threading.Event()
        self._sender = threading.Thread(target=self._send_all, name="notifier", daemon=True)
        self._said = set(self._news()) if self._channels else set()
        self._revision = 0
        if self._channels:
            self._sender.start()

    def poll(self) -> None:
        if self._channels is None or self._revision == self._session.revision:
            return
        self._revision = self._session.revision
        for key, text in self._news().items():
            if key not in self._said:
                self._said.add(key)
                self._outbox.put(text)
        self._report_failure()

    def close(self) -> None:
        if self._channels is None:
            return
        self.poll()
        self._outbox.put(_ending_text(self._session))
        self._outbox.put(None)
        self._sender.join(_LAST_WAIT_S)
        self._report_failure()

    def _report_failure(self) -> None:
        if self._has_failed.is_set():
            self._has_failed.clear()
            self._writer.log(NOT_DELIVERED, "warning")

    def _send_all(self) -> None:
        assert self._channels is not None
        while (text := self._outbox.get()) is not None:
            try:
                is_sent = send(
                    self._channels, f"rocmtune: {self._session.folder.name}", scrubbed(text)
                )
            except Exception:  # Its text may quote an address.
                is_sent = False
            if not is_sent:
                self._has_failed.set()

    def _news(self) -> dict[str, str]:
        return _best(self._session) | _failure_streak(self._session)


def _best(session: Session) -> dict[str, str]:
    """A kernel session has hundreds of targets, so its gains wait for the end."""
    target = session.server_target
    if target is None:
        return {}
    standing = ranking.leaderboard_of(session, target)
    leader = next(iter(standing.ranked), None)
    if standing.challenger and standing.outcome == "faster":
        settings = reports.settings_text(session, standing.challenger)
        text = f"{reports.outcome_text(session, standing)}: {settings}"
        sides = reports.sides_of(session, standing.verdict)
        return {f"proven {standing.challenger.id}": "\n".join([text, *sides])}
    gain = reports.gain_of(session, leader) if leader else None
    if leader is None or not ranking.is_ahead(session, leader) or leader.id in session.verdicts:
        return {}
    if gain and gain[0] - 1 <= points.smallest_step(session, target):
        return {}
    how_much = f", {gain[0]:.2f}x the baseline" if gain else ""
    settings = reports.settings_text(session, leader)
    text = f"new best, unconfirmed{how_much}: trial {leader.id}, {settings}"
    return {f"leads {leader.id}": text}


def _failure_streak(session: Session) -> dict[str, str]:
    streak = []
    for trial in reversed(session.trials.values()):
        if trial.state == "complete":
            break
        if trial.state == "failed":
            streak.append(trial)
    if len(streak) < (_STREAK if session.server_target else _STREAK_FOR_KERNELS):
        return {}
    text = f"{len(streak)} trials in a row have failed; the last: {first_line(streak[0].failure)}"
    return {f"streak {streak[-1].id}": text}


def _ending_text(session: Session) -> str:
    run, target = session.run, session.server_target
    if problem := run.failure or run.refusal:
        return f"failed: {first_line(problem)}"
    if session.phases:
        return f"{run.ending}: {wording.outcome_text(session)}"
    if target:
        leaderboard = ranking.leaderboard_of(session, target)
        return f"{run.ending}: {reports.outcome_text(session, leaderboard)}"
    return f"{run.ending}: {summarise(session).verdict_text()}"
