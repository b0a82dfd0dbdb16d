"""The pool compiles what a worker notes of a launch, under the key that Triton looks for."""

import os
import subprocess
import sys

import pytest
from support.paths import TESTS

PROGRAM = """
import os, pickle, subprocess, sys
from pathlib import Path
import triton
from support import launching_without_a_gpu as theirs
from rocmtune.core.measure.triton_launches import noting_launches

def entries():
    return {each.parent.name for each in Path(os.environ["TRITON_CACHE_DIR"]).glob("*/scale.json")}

triton.runtime.driver.set_active(theirs.Driver())
with noting_launches() as noted:
    theirs.launch(32, warmup=False)
    theirs.launch(64, warmup=False)
assert len(set(noted)) == 2 and not entries()

pool = "import pickle, sys; [each.compile() for each in pickle.load(sys.stdin.buffer)]"
subprocess.run([sys.executable, "-c", pool], input=pickle.dumps(noted), check=True)
built = entries()
theirs.launch(32, warmup=True)
theirs.launch(64, warmup=True)
assert len(built) == 2 and entries() == built

with noting_launches() as noted:
    theirs.launch(16, warmup=False)
    theirs.launch(32, warmup=False)  # It is loaded, and would fail on this driver if it ran.
assert len(noted) == 1
"""


@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
def test_the_worker_finds_in_the_cache_what_another_process_has_built(tmp_path, arch):
    env = os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}
    ran = subprocess.run(
        [sys.executable, "-c", PROGRAM, arch], cwd=TESTS, env=env, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
