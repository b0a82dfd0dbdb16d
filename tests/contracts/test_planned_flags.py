"""Every flag of a planned server is one that the published releases' parsers define."""

import re

import pytest
from support.paths import stack_source
from support.planned_commands import planned_arguments

from rocmtune.core.backends.reliances.check import packages

PARSERS = {
    "vllm": ("engine/arg_utils.py", "entrypoints/**/cli_args.py"),
    "sglang": ("srt/server_args.py", "srt/arg_groups/fields/*.py"),
}


@pytest.mark.parametrize("framework", PARSERS)
def test_each_release_defines_every_planned_flag(framework):
    servers, _ = planned_arguments(framework)
    flags = {word for arguments in servers for word in arguments if word.startswith("--")}
    assert {"--trust-remote-code", "--host", "--kv-cache-dtype"} < flags
    for release in packages()[framework].releases:
        folder = stack_source(framework, release) / framework
        source = "".join(f.read_text() for each in PARSERS[framework] for f in folder.glob(each))
        # A flag is spelt out, or made from the name of a dataclass's field.
        fields = re.findall(r"^    (\w+): ", source, re.MULTILINE)
        defined = {
            *re.findall(r'"(--[\w-]+)"', source),
            *(f"--{n}".replace("_", "-") for n in fields),
        }
        assert flags - defined == set(), release
