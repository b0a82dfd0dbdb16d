"""Lets a server's owner read and change it while it runs. No export has this package."""

import functools

from . import routing, scheduler, tables


@functools.cache
def install(framework: str) -> None:
    scheduler.install(framework)
    routing.install(framework)
    if framework == "vllm":
        tables.install()
