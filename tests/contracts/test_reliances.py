"""The list of what we rely on in the stacks: against their source, and against our own.

scripts/fetch-stack-sources gets the published releases. With ROCMTUNE_AITER_SOURCE or
ROCMTUNE_ATOM_SOURCE set to a checkout, that is checked too.
"""

import os
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import installed_aiter
from support.paths import stack_source
from support.stack_uses import UNKNOWN, Use, uses_in, variables_in

from rocmtune import core
from rocmtune.cli.doctor_command import doctor
from rocmtune.core.backends import registry, stack_layers
from rocmtune.core.backends.aiter import fused_moe, quantised, tile_families, tile_files
from rocmtune.core.backends.aiter.tables.kinds import TABLE_KINDS
from rocmtune.core.backends.reliances.check import Feature, Reliance, check, packages
from rocmtune.core.backends.reliances.package_source import PackageSource
from rocmtune.core.engine.availability import providers_in
from rocmtune.core.hardware import host
from rocmtune.core.plug_in import mxfp4_moe, norm
from rocmtune.core.session import attention_choice
from rocmtune.core.session.optimization import FILES

FEATURES = [feature for package in packages().values() for feature in package.features]
LISTED = [r for each in FEATURES for line in each.needs for r in Reliance.alternatives_in(line)]
NAMES = {each.name for each in LISTED}
LAST_NAMES = {name.rpartition(".")[2] for name in NAMES}
TEXTS = {each.text for each in LISTED if each.text}
# What a stack returns is often a tensor or a container, whose members are not the stack's.
PLAIN_MEMBERS = {
    name for kind in (torch.Tensor, torch.nn.Module, dict, str) for name in dir(kind)
} | {"__enter__", "__exit__", "__file__", "cache_clear", "name", "parse_args"}


def numbers_of(release):
    return [int(number) for number in re.findall(r"\d+", release)]


@pytest.mark.parametrize(
    ("name", "release"), [(p.name, release) for p in packages().values() for release in p.releases]
)
def test_each_claimed_release_has_what_we_rely_on(name, release):
    folder = stack_source(name, release) / name
    package = packages()[name]
    broken = {feature.what: why for feature, why in check(package, folder, release).broken}
    too_new = {
        each.what for each in package.features if numbers_of(each.since) > numbers_of(release)
    }
    assert {what: why for what, why in broken.items() if what not in too_new} == {}
    assert broken.keys() == too_new


def test_the_first_release_of_each_feature_is_checked():
    for package in packages().values():
        assert {each.since for each in package.features} <= {"", *package.releases}


@pytest.mark.parametrize("name", ["aiter", "atom"])
def test_a_checkout_has_what_we_rely_on(name):
    if not (checkout := os.environ.get(variable := f"ROCMTUNE_{name.upper()}_SOURCE")):
        pytest.skip(f"needs {variable}")
    assert check(packages()[name], Path(checkout, name), "").broken == []


def is_listed(use):
    owner, _, last = use.name.rpartition(".")
    if use.name == UNKNOWN:
        fitting = LISTED
    elif owner == UNKNOWN:
        fitting = [each for each in LISTED if each.name.endswith(f".{last}")]
    else:
        fitting = [each for each in LISTED if each.name == use.name]
    if not fitting and last in PLAIN_MEMBERS and (owner == UNKNOWN or is_listed(Use(owner))):
        return True
    if use.ordered is None:
        return bool(fitting) or any(name.startswith(f"{use.name}.") for name in NAMES)
    return any(covers(each, use) for each in fitting)


def covers(reliance, call):
    if reliance.arguments is None:
        # A class that is made at run time has its fields listed where they are declared.
        return not call.ordered and call.named and call.named <= LAST_NAMES
    named = {name[:-1] for name in reliance.arguments if name.endswith("=")}
    ordered = len(reliance.arguments) - len(named)
    return call.named <= named and (
        call.ordered <= ordered if call.is_spread else call.ordered == ordered
    )


def our_files():
    """A server's flags and log lines are checked with the servers' adapters."""
    paths = sorted(Path(core.__file__).parent.rglob("*.py"))
    return [path for path in paths if not {"serving", "server"} & set(path.parts[-3:])]


def test_the_list_has_every_name_and_parameter_that_our_code_uses():
    # In a backend, a module whose name is computed is a stack's. The registry's is a plug-in.
    theirs = set(Path(stack_layers.__file__).parent.rglob("*.py")) - {Path(registry.__file__)}
    uses = {
        (path.name, use)
        for path in our_files()
        for use in uses_in(path.read_text(), path in theirs)
    }
    assert {use.name.split(".")[0] for _, use in uses} == {"vllm", "sglang", "aiter", UNKNOWN}
    assert sorted(f"{file}: {use.name}" for file, use in uses if not is_listed(use)) == []


@pytest.mark.parametrize(
    "line",
    [
        "from vllm.config import NewConfig",
        "import vllm.config\nvllm.config.VllmConfig(new=1)",
        "importlib.import_module('sglang.srt.added')",
        "core = installation.module('jit.core')\ncore.NEW",
        "getattr(installation.module(), 'added', None)",
        "installation.module('jit.core').get_asm_dir('gfx942')",
        "def f():\n    return installation.module('tuned_gemm').tgemm.mm(*a)\nf().added()",
        "def f(self):\n    self.c.added\ndef g(self):\n    self.c = module('jit.core')",
    ],
)
def test_a_new_use_in_our_code_would_be_noticed(line):
    assert not all(map(is_listed, uses_in(line)))


def test_the_list_has_every_variable_that_our_code_names():
    named = {
        name
        for path in our_files()
        if path.name != "secrets.py"
        for name in variables_in(path.read_text())
    }
    assert "AITER_JIT_DIR" in named
    assert named - TEXTS - LAST_NAMES == set()


def test_the_list_has_every_name_in_our_tables():
    names = {f"aiter.{m}.{f}" for m, f in (*stack_layers.TABLE_LOOKUPS, stack_layers.TILE_LOOKUP)}
    names |= {f"aiter.{each}.AITER_TRITON_CONFIGS_PATH" for each in tile_files.CONFIG_MODULES}
    names |= {f"aiter.{f.module_name}.{f.function}" for f in tile_families.FAMILIES.values()}
    names |= {f"aiter.jit.core.AITER_CONFIGS.{each.variable}_FILE" for each in TABLE_KINDS.values()}
    names |= {".".join(each) for each in mxfp4_moe.AITER_CALLERS.values()}
    names |= {".".join(each) for each in norm.PLACES}
    names |= {f"{each}.{mxfp4_moe.AITER_LOOKUP}" for each in mxfp4_moe.AITER_MODULES.values()}
    scripts = {fused_moe.SCRIPT + "FmoeTuner"}
    for table in (*quantised.TABLES.values(), quantised.INT8_ASM):
        names |= {f"aiter.{each.function}" for each in (table, *table.ck.values())}
        names |= {f"hsa/*/{table.asm_list}"} if table.asm_list else set()
        scripts |= {each.file + each.variable for each in table.ck.values()}
    names |= {"csrc." + each.replace("/", ".").replace(".py", ".") for each in scripts}
    assert names - NAMES == set()
    for name in [name for tables in stack_layers.TABLE_LOOKUPS.values() for name in tables]:
        assert stack_layers.file_setting(name) == f"{TABLE_KINDS[name].variable}_FILE"
    for name in attention_choice.BACKEND_NAMES.values():
        rivals = registry.backend(name).rivals.values()
        assert {each for names in rivals for each in names} <= LAST_NAMES | TEXTS
    rows = [{"libtype": libtype} for libtype in ("ck", "cktile")]
    modules = {
        TABLE_KINDS[name].module_of(row)
        for name, table in quantised.TABLES.items()
        for row in rows
        if row["libtype"] in table.ck
    }
    assert modules <= TEXTS


def test_the_list_has_every_log_line_that_shows_a_table_in_use():
    patterns = [
        pattern
        for each in registry.backends().values()
        for name, pattern in each.log_patterns_by_variable.items()
        if variables_in(repr(f"{name}X"))
    ]
    parts = {fragment.replace(FILES, "").strip() for each in patterns for fragment in each}
    parts.add(fused_moe._CHOICE)
    assert len(patterns) == 4
    assert [part for part in parts if not any(part in text for text in TEXTS)] == []


def test_each_feature_names_providers_that_doctor_lists():
    rows = [(offer.subject, offer.provider) for offer in providers_in(host.environment())]
    patterns = [Feature("", [], [pattern]) for each in FEATURES for pattern in each.providers]
    assert [each for each in patterns if not any(each.serves(*row) for row in rows)] == []


SMALL_PACKAGE = {
    "__init__.py": "from .ops import *\nfrom . import kernels as renamed\n",
    "ops.py": """from pkg import *
from pkg.kernels import Base
try:
    def gemm(x, w, bias=None, *, split=1):
        # A comment that says hidden.
        log(f"shape is M:{x}, " "not found", getenv("PKG_TABLE_FILE"))
except ImportError:
    pass
class Layer(Base):
    def __init__(self, size):
        self.weight = size
layer = Layer(1)
""",
    "kernels.py": "class Base:\n    rows: int\n    def run(self, x): ...\n",
    "newer.py": "def (",
}


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("pkg.gemm(x, _, split=)", None),
        ("pkg.layer.run(x)", None),
        ("pkg.layer.weight", None),
        ("pkg.Layer(size)", None),
        ("pkg.renamed.Base(rows=)", None),
        ("pkg.ops says M:{}, not found", None),
        ("pkg.core | pkg.ops", None),
        ("pkg/k*.py says rows", None),
        ("pkg.core | pkg.config", "pkg.core is missing"),
        ("pkg.layer.bias", "is missing"),
        ("pkg.gemm(x)", "missing a required argument: 'w'"),
        ("pkg.gemm(x, w, bias, split)", "too many positional"),
        ("pkg.gemm(x, w, dtype=)", "'dtype'"),
        ("pkg.gemm(w, x)", "takes x where rocmtune passes w"),
        ("pkg.renamed.Base(columns=)", "'columns'"),
        ("pkg.layer()", "not a function"),
        ("pkg.ops says hidden", "does not have the text"),
        ("pkg.ops says PKG_TABLE", "does not have the text"),
        ("pkg/k*.py says columns", "does not have the text"),
        ("pkg/table.csv", "is missing"),
        ("pkg.newer.name", "cannot be read"),
    ],
)
def test_each_kind_of_change_in_a_package_is_found(tmp_path, line, problem):
    for name, text in SMALL_PACKAGE.items():
        (tmp_path / name).write_text(text)
    found = Feature("", [line]).problems_in(PackageSource({"pkg": tmp_path}))
    assert problem in found[0] if problem else found == []


@pytest.mark.parametrize(
    ("name", "version", "holds"),
    [
        ("vllm", "0.36.0+rocm720", True),
        ("vllm", "0.37.0", False),
        ("sglang", "1.0.10", False),
        ("aiter", "0.1.21.dev3+ge4048607a.d20260822", True),
        ("aiter", "0.1.21.dev4+g1234567", False),
        ("atom", "0.1.0", False),
    ],
)
def test_written_routes_hold_only_for_the_versions_that_were_read(name, version, holds):
    assert packages()[name].routes_hold_for(version) == holds


def test_doctor_says_what_an_installed_package_lacks_and_which_routes_are_unchecked(
    tmp_path, monkeypatch, capsys
):
    site = tmp_path / "site"
    installed_aiter.install("stand_in", site, monkeypatch)
    (site / "amd_aiter-9.0.dist-info").mkdir()
    (site / "amd_aiter-9.0.dist-info/METADATA").write_text("Name: amd-aiter\nVersion: 9.0\n")
    (site / "aiter/__init__.py").write_text("raise SystemExit('doctor must not import this')")
    triton = next(each for each in packages()["aiter"].features if "tiles of its" in each.what)
    [line] = [line for line in triton.needs if "CONFIGS_PATH" in line]
    monkeypatch.setattr(
        "rocmtune.core.backends.reliances.check.packages",
        lambda: {"aiter": replace(packages()["aiter"], features=[replace(triton, needs=[line])])},
    )

    def run_doctor():
        doctor.main(["--device", "cpu", "--stack", "atom"], standalone_mode=False)
        return capsys.readouterr()

    assert re.search(r"AITER bf16 +triton +yes", run_doctor().out)

    (site / "aiter/ops/triton/utils/config_utils.py").write_text("")
    result = run_doctor()
    assert re.search(r"AITER bf16 +triton +no: \S+AITER_TRITON_CONFIGS_PATH is missing", result.out)
    assert re.search(r"AITER bf16 +hipblaslt +yes", result.out)
    assert "AITER 9.0 does not suit the tiles of its Triton GEMMs" in result.err
    assert "are unchecked on AITER 9.0" in result.err
