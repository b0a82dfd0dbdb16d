"""This module ties the life of a process group to that of the process that started it."""

import fcntl
import os
import signal


def kill_group_at_end_of_file(pipe_reader: int, process_group: int) -> None:
    """Makes the kernel kill the group once the pipe's last writer is gone.

    This needs no thread in a child that may hang, and unlike PR_SET_PDEATHSIG it also reaches the
    compilers that a child starts. Outside Linux, children leave when they find the channel closed.
    """
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(pipe_reader, fcntl.F_SETOWN, -process_group)
        fcntl.fcntl(pipe_reader, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe_reader, fcntl.F_SETFL, os.O_ASYNC)
