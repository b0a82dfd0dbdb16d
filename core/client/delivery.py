"""Delivers a command to a session's engine, and starts an engine where there is none."""

import contextlib
import os
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from rocmtune.core.client import channel, engine_process
from rocmtune.core.client.commands import (
    COMMANDS,
    REPLIES,
    Command,
    Extend,
)
from rocmtune.core.errors import InputError, RocmtuneError
from rocmtune.core.hardware import stacks
from rocmtune.core.session import access, database, lock
from rocmtune.core.workers.lifeline import kill_group_at_end_of_file
from rocmtune.core.workers.process import python_command, python_environment

LOG_NAME = "engine.log"
READ_ONLY_VARIABLE = "ROCMTUNE_READONLY"
_POLL_S = 0.05
_REACH_TIMEOUT_S = 15


def is_read_only() -> bool:
    return os.environ.get(READ_ONLY_VARIABLE, "0") not in ("", "0")


def refuse_if_read_only() -> None:
    if is_read_only():
        raise InputError(
            f"this is read-only (--readonly, or ${READ_ONLY_VARIABLE}), so nothing is changed"
        )


@contextlib.contextmanager
def tied_engine(folder: Path, request: Extend, variables: Mapping[str, str]) -> Iterator[None]:
    """Starts an engine that ends with this block, or with this process, however that ends."""
    lifeline, held = os.pipe()
    try:
        deliver(folder, request, lambda: spawn_engine(folder, request, variables, lifeline))
        yield
    finally:
        os.close(held)
        os.close(lifeline)


def deliver(folder: Path, command: Command, without_engine: Callable[[], str | None]) -> str:
    """Returns the engine's answer to a command, or that of `without_engine` if none is running.

    An engine can start or leave between any two steps, so they are tried again while there is no
    answer. `without_engine` asks for that by returning None.
    """
    refuse_if_read_only()
    database.require_session(folder)
    deadline = time.monotonic() + _REACH_TIMEOUT_S
    while time.monotonic() < deadline:
        if lock.engine_pid(folder) is None:
            if (message := without_engine()) is not None:
                return message
        elif (engine := engine_process.engine_of(folder)) and engine_process.is_frozen(engine):
            raise RocmtuneError(
                f"the engine of {folder} is frozen; `kill -CONT {engine.pid}` wakes it, and "
                "`rocmtune stop` ends it"
            )
        elif reply := channel.ask(folder, command):
            return reply.unwrap()
        time.sleep(_POLL_S)
    raise RocmtuneError(
        f"cannot reach the process that holds {folder}; only the user who started it can steer "
        "it, from the same host and container"
    )


def spawn_engine(
    folder: Path,
    request: Extend,
    variables: Mapping[str, str] | None = None,
    lifeline: int | None = None,
) -> str | None:
    """Starts a detached engine, and returns its answer, or None if another holds the session."""
    try:
        with contextlib.suppress(FileExistsError):
            (folder / LOG_NAME).touch(access.file_mode_of(folder), exist_ok=False)
        log = (folder / LOG_NAME).open("ab")
    except OSError as error:
        raise InputError(f"cannot write to the session {folder}: {error.strerror}") from error
    with log:
        engine = subprocess.Popen(
            [*python_command(engine_process.ENGINE_MODULE), str(folder.resolve())],
            cwd="/",
            env=variables or stacks.with_absolute_paths(python_environment()),
            pass_fds=() if lifeline is None else (lifeline,),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        )
    if lifeline is not None:
        kill_group_at_end_of_file(lifeline, engine.pid)
    # The answer ends with the engine's standard output, long before the engine does.
    assert engine.stdin is not None and engine.stdout is not None
    with contextlib.suppress(BrokenPipeError), engine.stdin:
        engine.stdin.write(COMMANDS.dump_json(request))
    with engine.stdout:
        line = engine.stdout.readline()
    if line:
        threading.Thread(target=engine.wait, name="engine reaper", daemon=True).start()
        return REPLIES.validate_json(line).unwrap()
    if engine.wait() != 0:
        raise RocmtuneError(f"the engine did not start; see {folder / LOG_NAME}")
    return None
