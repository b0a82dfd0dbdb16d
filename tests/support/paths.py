"""The folders and files of the checkout that tests read."""

from pathlib import Path

TESTS = Path(__file__).parents[1]
ROOT = TESTS.parent
INPUTS = TESTS / "support" / "inputs"
EXAMPLES = ROOT / "examples"
