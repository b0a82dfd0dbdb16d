"""Runs `rocmtune` in a fork of a process that has only imported it, which saves a second a call.

The engine, its workers and the commands that run in the background still start from nothing.
"""

import multiprocessing.forkserver
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["rocmtune.cli.main"])


def run(arguments):
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, "stdout"), Path(folder, "stderr")]
        process = _FORKS.Process(target=_main, args=(arguments, dict(os.environ), outputs))
        process.start()
        process.join()
        texts = [each.read_text() for each in outputs]
    return subprocess.CompletedProcess(arguments, process.exitcode, *texts)


def _main(arguments, variables, outputs):
    from rocmtune.cli.main import main

    for descriptor, path in enumerate(outputs, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    os.environ.clear()
    os.environ.update(variables)
    sys.path[:0] = filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))
    sys.argv = ["rocmtune", *arguments]
    main()


def start_the_server():
    """Before any test, so that it is no test's process and has no test's variables."""
    multiprocessing.forkserver.ensure_running()
