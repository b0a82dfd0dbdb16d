"""The catalogues of knobs: against their own rules, and against the frameworks' source.

scripts/fetch-stack-sources gets the published releases. With ROCMTUNE_ATOM_SOURCE or
ROCMTUNE_AITER_SOURCE set to a checkout, that is checked too.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.paths import stack_source
from support.servers import command_of

from rocmtune.core.backends.reliances.check import packages
from rocmtune.core.serving import own_knobs
from rocmtune.core.serving.adapters import ADAPTERS
from rocmtune.core.serving.help_text import Help
from rocmtune.core.serving.knobs.conditions import plain

FRAMEWORKS = [name for name, adapter in ADAPTERS.items() if adapter.catalogue]
RELEASES = [(name, release) for name in ("vllm", "sglang") for release in packages()[name].releases]


def usual_command(framework):
    return command_of([*ADAPTERS[framework].program, "./model"])


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_each_entry_is_whole_and_passes_the_checks_that_a_users_does(framework):
    command = usual_command(framework)
    for knob in command.catalogue:
        own_knobs.check(command, knob)
        assert knob.why and knob.source and command.setting_named(knob.name) == knob.name
        for case in (case for case in knob.all_cases if case.values):
            assert (case.gain or knob.gain) and knob.addresses, knob.name
        assert command.catalogue.can_be_lossy(knob.name) == bool(knob.lossy), knob.name
    assert set(command.adapter.roles.values()) - {"--pipeline-parallel-size"} <= {
        knob.name for knob in command.catalogue
    }


def words_of(knob, release):
    """Yields the values that a source file must spell out: those that are names."""
    for case in (case for case in knob.all_cases if case.is_in(release)):
        yield from (v for v in case.values if isinstance(v, str) and re.fullmatch(r"[\w-]+", v))


def mismatches(framework, package, folder, release):
    """Returns what the catalogue says of a package and its source does not bear out."""
    found = []
    for knob in usual_command(framework).catalogue:
        if not (knob.source[0].startswith(f"{package}/") and knob.is_in(release)):
            continue
        texts = ["".join(f.read_text() for f in folder.glob(each)) for each in knob.source]
        name = knob.name.rpartition(".")[2].removeprefix("--")
        if not re.search(rf"\b{re.sub('[-_]', '[-_]', name)}\b", texts[0]):
            found.append(knob.name)
        found += [
            f"{knob.name}={word}"
            for word in words_of(knob, release)
            if not re.search(rf"\b{word}\b", "".join(texts))
        ]
        read = re.search(
            rf"""(?:getenv|get|_var)\(\s*"{name}",\s*"(\w+)"|{name} = Env\w+\((\w+)\)""", texts[0]
        )
        if read and knob.default is not None and plain(read[1] or read[2]) != plain(knob.default):
            found.append(f"{knob.name} is {read[1] or read[2]} by default")
    return found


@pytest.mark.parametrize(("framework", "release"), RELEASES)
def test_each_claimed_release_has_its_knobs_with_their_values_and_defaults(framework, release):
    folder = stack_source(framework, release)
    assert mismatches(framework, framework, folder, release) == []


@pytest.mark.parametrize("package", ["aiter", "atom"])
def test_a_checkout_has_its_knobs(package):
    if not (checkout := os.environ.get(variable := f"ROCMTUNE_{package.upper()}_SOURCE")):
        pytest.skip(f"needs {variable}")
    assert mismatches("atom", package, Path(checkout), None) == []


def test_a_source_that_disagrees_is_noticed():
    Path("vllm").mkdir()
    Path("vllm/envs.py").write_text('os.getenv("VLLM_ROCM_USE_AITER", "True")')
    found = mismatches("vllm", "vllm", Path(), "0.36.0")
    assert {"VLLM_ROCM_USE_AITER is True by default", "--attention-backend=TRITON_ATTN"} < {*found}
    assert "VLLM_ROCM_USE_AITER_MOE" in found and "VLLM_ROCM_USE_AITER" not in found


def test_llama_cpp_lists_its_knobs():
    program = Path(sys.prefix) / "llama.cpp" / "bin" / "llama-server"
    if not program.exists():
        pytest.skip("needs scripts/install-llama-cpp")
    command = usual_command("llama.cpp")
    text = subprocess.run([program, "--help"], capture_output=True, text=True, check=True).stdout
    server_help = Help.parse(text, command.dialect)
    for knob in command.catalogue:
        assert server_help.rejection_reason(knob.name) is None
        assert all(word in text for word in words_of(knob, None))
