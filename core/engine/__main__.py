"""The engine's process.

It reads its request from standard input, and answers on standard output once it holds the session.
If it ends with status 0 and no answer, another engine holds the session.
"""

import contextlib
import gc
import os
import signal
import sys
from pathlib import Path

from rocmtune.core.client.channel import Listener
from rocmtune.core.client.commands import COMMANDS, REPLIES, CommandReply, Extend
from rocmtune.core.engine.loop import Engine
from rocmtune.core.errors import RocmtuneError
from rocmtune.core.session import access
from rocmtune.core.session.lock import WriterLock
from rocmtune.core.session.store import Writer

_LOCK_WAIT_S = 10
# After each write to the store, the engine waits this long for a model's fit to let it go on.
THREAD_TURN_S = 0.0002


def _answer(reply: CommandReply) -> None:
    with contextlib.suppress(BrokenPipeError):  # The console may be gone already.
        os.write(sys.stdout.fileno(), REPLIES.dump_json(reply) + b"\n")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())


def main(folder: Path) -> None:
    sys.setswitchinterval(THREAD_TURN_S)
    request = COMMANDS.validate_json(sys.stdin.buffer.read())
    assert isinstance(request, Extend)
    access.follow_the_store(folder)
    with contextlib.ExitStack() as cleanup:
        try:
            # Never closed: it must last until the process is gone.
            lock = WriterLock.acquire(folder, wait_s=_LOCK_WAIT_S)
            if lock is None:
                return
            cleanup.callback(access.bring_into_line, folder)
            writer = cleanup.enter_context(contextlib.closing(Writer(folder)))
            listener = cleanup.enter_context(contextlib.closing(Listener(folder)))
            engine = Engine(writer, listener, request)
        except RocmtuneError as error:
            _answer(CommandReply(str(error), error.exit_code))
            return
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: engine.stop())
        lock.announce_engine()
        _answer(CommandReply("started the engine"))
        try:
            engine.run()
        except Exception as error:
            lock.leave_word(writer.session.run.failure or str(error))
            raise


if __name__ == "__main__":
    main(Path(sys.argv[1]))
    # The last search for garbage would take half a second, while others wait for the lock.
    gc.freeze()
