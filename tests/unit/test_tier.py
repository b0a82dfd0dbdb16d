"""The unit tier refuses every common way of starting a process."""

import os
import subprocess

import pytest


def test_a_unit_test_cannot_start_a_process():
    for start in (lambda: subprocess.run(["true"]), lambda: os.system("true")):
        with pytest.raises(pytest.fail.Exception, match="starts no process"):
            start()
