"""AITER's three backends: its GEMM tables, the tiles of its Triton GEMMs, and its fused MoE."""

import functools
import json
import logging
import logging.handlers
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import ClassVar

from rocmtune.core.backends import plug_in_export, stack_layers
from rocmtune.core.backends.aiter import (
    export,
    flydsl,
    fused_moe,
    gemm,
    opus,
    quantised,
    tile_export,
    tile_families,
    tile_files,
    triton_gemm,
)
from rocmtune.core.backends.aiter.installation import TableFacts, TileFacts
from rocmtune.core.backends.aiter.tables.kinds import TABLE_KINDS
from rocmtune.core.backends.aiter.tables.table_activation import JIT_VARIABLE
from rocmtune.core.backends.backend import (
    Availability,
    Backend,
    DiscoveryContext,
    LoadCheck,
    LogPattern,
    NothingToLoadError,
)
from rocmtune.core.backends.export import Export, TargetResult
from rocmtune.core.backends.gemm_workload import StackGemm
from rocmtune.core.backends.stack_layers import GemmBackend, Reached
from rocmtune.core.hardware import stacks
from rocmtune.core.io.display import first_line
from rocmtune.core.kernels.family import Family
from rocmtune.core.kernels.gemm.shape import BLOCK_SCALES
from rocmtune.core.measure.contracts import Kernel
from rocmtune.core.session.optimization import FILES
from rocmtune.core.session.records import Discovery, Environment, Params

_ARCHITECTURES_WITHOUT = {"a4w4": ("gfx90a", "gfx942"), "bf16": (), "bf16_batched": ()}
_FAMILIES_OF_TABLES = tile_families.OF_TABLES.values()
_SAMPLE_TYPES = {"none": "bf16,", "row": "fp8,", "block": f"fp8,{BLOCK_SCALES}", "mx": "fp4,"}
_SAMPLE_MOE_ROW = (
    "16,1024,512,8,2,ActivationType.Silu,torch.bfloat16,torch.bfloat16,torch.bfloat16,"
    "QuantType.No,1,0"
)


class AiterGemmBackend(GemmBackend):
    """This backend tunes the rows of AITER's GEMM tables."""

    name = "aiter"
    export_formats = export.FORMATS
    facts_model = TableFacts
    log_patterns_by_variable: ClassVar[Mapping[str, LogPattern]] = {
        "AITER_CONFIG_": ["is tuned", FILES]
    }
    load_check_variables: ClassVar[Mapping[str, str]] = {"AITER_LOG_TUNED_CONFIG": "1"}

    def make_family(self) -> Family:
        providers = [*gemm.LIBTYPES.values(), triton_gemm.AiterTriton()]
        return Family(self.name, StackGemm.from_spec, gemm.AiterToday(), providers)

    def availability(self, environment: Environment) -> Iterator[Availability]:
        libtypes = {"bf16": ["hipblaslt", "asm"]}
        for name, table in quantised.TABLES.items():
            libtypes[name] = [*table.ck, *(["asm"] if table.asm_list else [])]
        tables_of: dict[str, Iterable[str]] = {
            triton_gemm.PROVIDER: tile_families.OF_TABLES,
            flydsl.LIBTYPE: flydsl.TABLES,
            opus.LIBTYPE: opus.ARCHITECTURES,
        }
        for provider, tables in tables_of.items():
            for name in tables:
                libtypes[name].append(provider)
        # Each sample has an M of its own, so that all of them can be pinned at once.
        m = 0
        for name, providers in libtypes.items():
            kind, why_not = TABLE_KINDS[name], _why_no_aiter(environment)
            if not why_not and environment.arch in _ARCHITECTURES_WITHOUT.get(name, ("gfx90a",)):
                why_not = f"{environment.arch} has no such kernels"
            for provider in providers:
                m += 8
                cells = {"B": "2", "M": str(m), "N": "256", "K": "512"}
                cells["q_dtype_w"] = "torch.int8" if name == "a8w8" else "torch.float8_e4m3fnuz"
                columns = [column for column in kind.shape if column in cells]
                text = f"{','.join(columns)}\n{','.join(cells[column] for column in columns)}\n"
                sample = f"{provider}_{kind.untuned_name}"
                lack = why_not or _why_no_libtype(provider, name, environment)
                yield Availability(f"AITER {name}", provider, lack, "atom", sample, text)

    def discover(self, context: DiscoveryContext) -> Discovery:
        return gemm.discover(context, self.name)

    def log_patterns(self, result: TargetResult, export: Export) -> list[LogPattern]:
        spec = result.target.spec | result.discovery.spec
        sizes = f"{spec['M']}, N:{spec['N']}, K:{spec['K']}"
        # A shape that is padded up to the row uses it too.
        row = [f"M:{sizes}" if "B" in spec else f"padded_M: {sizes} ", "is tuned", FILES]
        return [row, *tile_export.log_patterns(result, export)]

    def why_not_checkable(self, discovery: Discovery) -> str | None:
        return _foreign_modules(discovery)

    def is_reached(self, reached: Reached, gemm: StackGemm) -> bool:
        return reached.table == gemm.table

    def stack_kernel(self, workload: StackGemm, check: LoadCheck) -> Kernel:
        _lookup_log()
        return super().stack_kernel(workload, check)

    def is_loaded(self, workload: StackGemm, check: LoadCheck) -> bool:
        spec, winner = check.spec, check.winner
        our_table = os.environ[TABLE_KINDS[workload.table].variable]
        pattern = "is tuned", our_table, f"M:{spec['M']}, N:{spec['N']}, K:{spec['K']}"
        lines = [record.getMessage() for record in _lookup_log().buffer]
        if not any(all(fragment in line for fragment in pattern) for line in lines):
            return False
        return winner.provider != triton_gemm.PROVIDER or tile_export.is_loaded(workload, check)


class AiterTritonBackend(GemmBackend):
    """This backend tunes the tiles of AITER's Triton GEMMs, where a stack calls one directly."""

    name = export.TILES_BACKEND
    export_formats = export.FORMATS
    facts_model = TileFacts
    log_patterns_by_variable: ClassVar[Mapping[str, LogPattern]] = plug_in_export.LOG_PATTERNS

    def make_family(self) -> Family:
        baseline = triton_gemm.TilesToday()
        return Family(self.name, StackGemm.from_spec, baseline, [triton_gemm.AiterTriton()])

    def availability(self, environment: Environment) -> Iterator[Availability]:
        """Yields a row for each family that no table's row for `triton` covers."""
        families = [f for f in tile_families.FAMILIES.values() if f not in _FAMILIES_OF_TABLES]
        for number, family in enumerate(families, start=1):
            scales, why_not = family.scales[-1], _why_no_aiter(environment)
            lacking = ["gfx942"] if scales == "mx" else []
            if not why_not and environment.arch in ("gfx90a", *lacking):
                why_not = f"{environment.arch} has no such kernels"
            cells = f"{2 if family.is_batched else 1},{8 * number},512,512,{_SAMPLE_TYPES[scales]}"
            yield Availability(
                *(f"AITER {family.name}", triton_gemm.PROVIDER, why_not, "atom"),
                *(f"{family.name}.csv", f"B,M,N,K,dtype,variant\n{cells}\n"),
            )

    def discover(self, context: DiscoveryContext) -> Discovery:
        workload = StackGemm.from_spec(context.target.spec | context.route_spec)
        family = triton_gemm.family_of(workload)
        try:
            with context.keep_alive():
                facts = TileFacts(triton=tile_files.file_of(family, workload.shape))
        except (ImportError, AttributeError, FileNotFoundError) as error:
            raise NothingToLoadError(
                f"this AITER has no {family.name} for this GPU ({first_line(str(error))})"
            ) from None
        return Discovery(
            consumer=self.name,
            spec=triton_gemm.spec_of_today(workload),
            facts=facts.stored(),
            note=f"{workload.stack} calls AITER's Triton {family.name}, so its tiles are tuned",
        )

    def log_patterns(self, result: TargetResult, export: Export) -> list[LogPattern]:
        return tile_export.log_patterns(result, export)

    def is_reached(self, reached: Reached, gemm: StackGemm) -> bool:
        return reached.tiles == triton_gemm.family_of(gemm).name

    def stack_kernel(self, workload: StackGemm, check: LoadCheck) -> Kernel:
        _lookup_log()
        return super().stack_kernel(workload, check)

    def is_loaded(self, workload: StackGemm, check: LoadCheck) -> bool:
        return tile_export.is_loaded(workload, check)


class AiterMoeBackend(Backend):
    """This backend tunes the rows of AITER's fused-MoE table, through AITER's own tuner."""

    name = "aiter_moe"
    export_formats = export.FORMATS
    facts_model = TableFacts
    log_patterns_by_variable: ClassVar[Mapping[str, LogPattern]] = {
        "AITER_CONFIG_FMOE": ["[fused_moe] using", "kernelName1="]
    }

    def make_family(self) -> Family:
        return Family(self.name, None, gemm.AiterToday(), external_timer=fused_moe.OperatorTimer)

    def availability(self, environment: Environment) -> Iterable[Availability]:
        kind, why_not = TABLE_KINDS["fmoe"], _why_no_aiter(environment)
        text = f"{','.join(kind.shape)}\n{_SAMPLE_MOE_ROW}\n"
        return [
            Availability("AITER fmoe", fused_moe.PROVIDER, why_not, "atom", kind.untuned_name, text)
        ]

    def serves(self, family: str, stack: str) -> bool:
        return family == "moe" and stack in stacks.SERVING_STACKS

    def applies(self, context: DiscoveryContext) -> bool:
        with context.keep_alive():
            return stack_layers.uses_aiter(context.environment.stack, for_moe=True)

    def discover(self, context: DiscoveryContext) -> Discovery:
        return fused_moe.discover(context, self.name)

    def token_count(self, result: TargetResult) -> int:
        return export.token_count_of(result)

    def log_patterns(self, result: TargetResult, export: Export) -> list[LogPattern]:
        assert result.winner is not None
        return [["[fused_moe] using", repr(result.winner.params.get("kernelName1"))]]

    def why_not_checkable(self, discovery: Discovery) -> str | None:
        return _foreign_modules(discovery)

    def check_loaded(self, check: LoadCheck) -> float:
        """Returns 0, as AITER's benchmark checks the result itself and reports no error."""
        stack_layers.use_the_tables_of(check.environment.stack)
        key = json.loads(str(check.spec["key"]))
        fused_moe.operator_time_us(key, {}, expected=check.winner.params)
        return 0.0

    def time_operator_us(self, spec: Params, token_count: int, stack: str) -> float:
        stack_layers.use_the_tables_of(stack)
        key = json.loads(str(spec["key"])) | {"token": str(token_count)}
        return fused_moe.operator_time_us(key, {})


def _why_no_aiter(environment: Environment) -> str | None:
    is_usable = environment.kind == "rocm" or environment.stack == "atom"
    return stacks.unavailability_reason("atom") or (None if is_usable else "it needs an AMD GPU")


def _why_no_libtype(libtype: str, table: str, environment: Environment) -> str | None:
    if libtype == flydsl.LIBTYPE and not stacks.is_installed("flydsl"):
        return "this Python has no flydsl"
    if libtype == opus.LIBTYPE and environment.arch not in opus.ARCHITECTURES[table]:
        return f"{environment.arch} has no such kernels"
    return None


def _foreign_modules(discovery: Discovery) -> str | None:
    """Returns a reason not to try an export that links to modules which only the session names.

    Those would be run, and only the operator may name code to run.
    """
    folder = TableFacts.of(discovery).built_in
    is_ours = folder in ("", os.environ.get(JIT_VARIABLE))
    return None if is_ours else f"it was tuned with {JIT_VARIABLE}={folder}"


@functools.cache
def _lookup_log() -> logging.handlers.BufferingHandler:
    """Returns a handler that keeps all that AITER logs from the first call of this function on.

    It serves the whole process, as AITER logs a shape only once and a stack may ask early.
    """
    logger, handler = logging.getLogger("aiter"), logging.handlers.BufferingHandler(sys.maxsize)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    return handler
