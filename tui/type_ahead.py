"""Gives each key its whole effect before the next is routed.

Over a slow link keys come in bursts. Textual routes a burst at once, to whatever has the focus, so
the letters after a key that opens a form would miss the form.
"""

import asyncio
from collections import deque
from typing import TypeVar

from textual import events
from textual.app import App
from textual.message_pump import MessagePump

T = TypeVar("T")

# A form can be at work for minutes, and must not hold back the key that quits.
LONGEST_HOLD_S = 2.0
# One for the key, and one for the messages that its action sends.
_PASSES_PER_KEY = 2


class TypeAheadApp(App[T]):
    """This application holds each key back until the one before it has had its effect."""

    def __init__(self) -> None:
        super().__init__()
        self._typed_ahead: deque[events.Event] = deque()
        self.is_handling_a_key = False

    async def on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Key | events.Paste) and not event.is_forwarded:
            if self.is_handling_a_key:
                self._typed_ahead.append(event)
                return
            self.is_handling_a_key = True
            self.run_worker(self._route_what_was_typed_ahead)  # type: ignore[arg-type]
        await super().on_event(event)

    async def _route_what_was_typed_ahead(self) -> None:
        is_in_step = await self._has_settled()
        while self._typed_ahead:
            self.call_later(super().on_event, self._typed_ahead.popleft())
            is_in_step = is_in_step and await self._has_settled()
        self.is_handling_a_key = False

    async def _has_settled(self) -> bool:
        """Waits for the last key's effect. Returns False if that outlasts the longest hold."""
        await _caught_up(self, None)
        passes = 0
        while passes < _PASSES_PER_KEY and self.screen_stack:
            receiver = self.focused or self.screen
            for node in receiver.ancestors_with_self:
                # Nothing could be routed while the application itself is at work.
                if not await _caught_up(node, None if node is self else LONGEST_HOLD_S):
                    return False
            is_same = self.screen_stack and receiver is (self.focused or self.screen)
            passes = passes + 1 if is_same else 0
        return True


async def _caught_up(node: MessagePump, timeout_s: float | None) -> bool:
    has_caught_up = asyncio.Event()
    if node.call_later(has_caught_up.set):
        try:
            await asyncio.wait_for(has_caught_up.wait(), timeout_s)
        except asyncio.TimeoutError:
            return False
    return True
