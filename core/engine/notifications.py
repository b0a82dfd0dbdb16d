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
from rocmtune.core.session.state import Session
from rocmtune.core.session.store import Writer
from rocmtune.core.tuning.modes import mode_of, view_of

if TYPE_CHECKING:
    from apprise import Apprise

_LAST_WAIT_S = 15
NOT_DELIVERED = f"a notification was not delivered; `rocmtune notify` tests ${NOTIFY_VARIABLE}"


def channels() -> "Apprise | None":
    """Returns the services to notify, if any. Raises `InputError` for a bad address."""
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
    """Sends a message, and returns whether every service has taken it."""
    import apprise

    return bool(to.notify(title=title, body=text, body_format=apprise.NotifyFormat.TEXT))


class Notifier:
    """A notifier sends the session's news from a thread, so that a slow service delays nothing."""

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
        return view_of(self._session).news() | _failure_streak(self._session)


def _failure_streak(session: Session) -> dict[str, str]:
    streak = []
    for trial in reversed(session.trials.values()):
        if trial.state == "complete":
            break
        if trial.state == "failed":
            streak.append(trial)
    if len(streak) < mode_of(session).failure_streak:
        return {}
    text = f"{len(streak)} trials in a row have failed; the last: {first_line(streak[0].failure)}"
    return {f"streak {streak[-1].id}": text}


def _ending_text(session: Session) -> str:
    run = session.run
    if problem := run.failure or run.refusal:
        return f"failed: {first_line(problem)}"
    return f"{run.ending}: {view_of(session).outcome()}"
