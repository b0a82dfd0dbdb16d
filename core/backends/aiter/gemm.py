"""AITER's GEMM tables as providers, one for each libtype, and the discovery of their candidates."""

from dataclasses import replace
from typing import Any

from rocmtune.core.backends import stack_layers
from rocmtune.core.backends.aiter import (
    a16w16,
    flydsl,
    installation,
    opus,
    quantised,
    tile_families,
    tile_files,
    triton_gemm,
)
from rocmtune.core.backends.aiter.screening import listed_by, screened
from rocmtune.core.backends.aiter.tables.kinds import TABLE_KINDS
from rocmtune.core.backends.backend import DiscoveryContext, NothingToLoadError
from rocmtune.core.backends.gemm_workload import StackGemm
from rocmtune.core.io.display import first_line
from rocmtune.core.kernels.provider import ListedProvider
from rocmtune.core.measure.contracts import Kernel
from rocmtune.core.session import layer_moves
from rocmtune.core.session.records import Discovery, Environment, Params

# A name is some 500 characters, and a search seldom gets further down the list than this.
_FEWEST_NAMED_SOLUTIONS = 128
# FlyDSL lists thousands of kernels for a shape, and compiles each one before it can be timed.
_FEWEST_FLYDSL_KERNELS, _FLYDSL_KERNELS_PER_TRIAL = 128, 4


class AiterToday(ListedProvider[StackGemm]):
    """This baseline runs a GEMM through the stack's layer or AITER's own dispatch, as today."""

    name = "as_today"

    def warm_up(self, workload: StackGemm) -> None:
        stack_layers.use_the_tables_of(workload.stack)
        installation.module("tuned_gemm" if workload.table == "bf16" else "")
        if workload.is_watched:
            stack_layers.warm_up(workload.stack, workload)

    def bind(self, workload: StackGemm, params: Params, environment: Environment) -> Kernel:
        if workload.is_watched:
            return stack_layers.kernel_of(workload.stack, workload)
        stack_layers.use_the_tables_of(workload.stack)
        return (a16w16.today if workload.table == "bf16" else quantised.today)(workload)


class Libtype(ListedProvider[StackGemm]):
    """This provider runs the kernels of one libtype.

    A candidate's parameters are its row's cells.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    def bind(self, workload: StackGemm, params: Params, environment: Environment) -> Kernel:
        candidate = a16w16.candidate if workload.table == "bf16" else quantised.candidate
        kernel = candidate(workload, self.name, params)
        if self.name != opus.LIBTYPE:
            return kernel

        def run(*arguments: Any) -> object:
            with opus.with_every_kernel():
                return kernel.run(*arguments)

        return replace(kernel, run=run)


LIBTYPES = {
    name: Libtype(name)
    for name in ("hipblaslt", "asm", "ck", "cktile", "skinny", "torch", "flydsl", "opus")
}


def discover(context: DiscoveryContext, backend_name: str) -> Discovery:
    """Returns the GEMM's row today, and its table's kernels that can run it, fastest first."""
    spec = dict(context.route_spec)
    table = str(spec["table"])
    # Only the bf16 table's kernels take a bias, so elsewhere it costs both sides the same. The
    # exception is a layer that would move from torch, which adds it inside the GEMM.
    if table != "bf16" and not spec.get(layer_moves.MOVES):
        spec["bias"] = False
    gemm = StackGemm.from_spec(context.target.spec | spec)
    with context.keep_alive():
        AiterToday().warm_up(gemm)
    device = installation.device_cells(TABLE_KINDS[table])
    if table == "a4w4" and installation.gfx_of_the_gpu() == "gfx942":
        raise NothingToLoadError("gfx942 has no fp4 GEMM")
    if "B" in TABLE_KINDS[table].shape and gemm.shape.batch == 1:
        raise NothingToLoadError("a batch of 1 is not tuned as a batched GEMM")
    inputs = context.inputs_of(gemm)
    key = device | _shape_cells(gemm, str(inputs[1].dtype))
    with context.keep_alive():
        found = installation.discovery_of(context, backend_name, TABLE_KINDS[table], key)
    found.spec = spec
    if found.is_tuned and not context.settings.collect:
        return found

    context.run_once(gemm, AiterToday().bind(gemm, {}, context.environment), inputs)
    if context.settings.collect:
        return found
    cu_count, facts = int(device["cu_num"]), installation.TableFacts.of(found)
    with context.keep_alive():
        if table == "bf16":
            listers = a16w16.offers(gemm, inputs, cu_count)
            facts.today = a16w16.row_today(gemm, key)
        else:
            listers = quantised.offers(gemm, cu_count)
        listers[flydsl.LIBTYPE] = lambda: flydsl.offers(gemm)
        listers[opus.LIBTYPE] = lambda: opus.offers(gemm, cu_count)
        offers, failures = listed_by(listers)
    most = max(_FEWEST_FLYDSL_KERNELS, _FLYDSL_KERNELS_PER_TRIAL * (context.settings.trials or 0))
    if untried := offers.get(flydsl.LIBTYPE, [])[most:]:
        del offers[flydsl.LIBTYPE][most:]
    if family := tile_families.family_of(gemm):
        try:
            facts.triton = tile_files.file_of(family, gemm.shape)
            found.spec |= triton_gemm.spec_of_today(gemm)
        except Exception as error:
            failures["triton"] = first_line(f"{type(error).__name__}: {error}")
            found.spec["has_triton"] = False
    del inputs
    found.listed, note = screened(context, gemm, {LIBTYPES[n]: p for n, p in offers.items()})
    if solutions := found.listed.get("hipblaslt"):
        named = max(_FEWEST_NAMED_SOLUTIONS, context.settings.trials or 0)
        facts.hipblaslt_names = a16w16.kernel_names(solutions[:named])
        facts.hipblaslt = a16w16.hipblaslt_build()
    found.facts = facts.stored()
    context.warnings.extend(
        f"AITER's {name} kernels are left out of its {table} table: {cause}"
        for name, cause in failures.items()
    )
    if untried:
        note += f"; {len(untried)} less likely flydsl kernels are not timed"
    if spec.get(layer_moves.MOVES):
        note += "; the baseline is vLLM's present kernel, and the layer moves only as a whole"
    found.note = "\n".join([f"AITER's {table} table: {note}", *context.warnings])
    return found


def _shape_cells(gemm: StackGemm, weight_dtype: str) -> dict[str, str]:
    shape = gemm.shape
    cells = {
        **dict(zip("BMNK", (shape.batch, shape.m, shape.n, shape.k), strict=True)),
        **dict.fromkeys(("dtype", "q_dtype_w"), weight_dtype),
        "bias": shape.bias,
        "outdtype": gemm.output_dtype,
        "scaleAB": gemm.scales != "none",
        "bpreshuffle": gemm.is_preshuffled,
    }
    return {name: str(cells[name]) for name in TABLE_KINDS[gemm.table].shape}
