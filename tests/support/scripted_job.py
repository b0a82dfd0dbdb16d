"""A job for a real worker, which does what a test tells it to."""

import os
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ScriptedJob:
    """It leaves a file of its name, waits for the file `go` if asked to, and ends as told."""

    folder: Path
    name: str
    waits: bool = False
    ending: str = "return"
    more_output: str = ""

    def run(self, heartbeat):
        print(f"output of {self.name}{self.more_output}", flush=True)
        (self.folder / self.name).touch()
        while self.waits and not (self.folder / "go").exists():
            if self.ending != "hang":
                heartbeat()
            time.sleep(0.01)
        if self.ending == "crash":
            os._exit(3)
        if self.ending == "raise":
            raise ValueError(self.name)
        return self.name
