"""The folders and files of the checkout that tests read."""

import os
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
ROOT = TESTS.parent
INPUTS = TESTS / "support" / "inputs"
EXAMPLES = ROOT / "examples"


def stack_source(package, release):
    """Returns the folder that holds a release's package. Outside CI, a missing one is a skip."""
    folder = Path(sys.prefix, "stack-sources", f"{package}-{release}")
    if not folder.is_dir() and not os.environ.get("ROCMTUNE_NEEDS_STACK_SOURCES"):
        pytest.skip("needs scripts/fetch-stack-sources")
    return folder
