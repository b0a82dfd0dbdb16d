"""AITER's three backends: its GEMM tables, the tiles of its Triton GEMM, and its fused MoE."""

import functools
import json
import logging
import logging.handlers
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import ClassVar

from rocmtune.core.backends import stack_layers
from rocmtune.core.backends.aiter import export, fused_moe, gemm, quantised, triton_gemm
from rocmtune.core.backends.aiter.installation import TableFacts, TileFacts
from rocmtune.core.backends.aiter.tables.kinds import TABLE_KINDS
from rocmtune.core.backends.aiter.tables.table_activation import JIT_VARIABLE
from rocmtune.core.backends.backend import (
    Availability,
    Backend,
    DiscoveryContext,
    LoadCheck,
    LogPattern,
)
from rocmtune.core.backends.export import Export, TargetResult
from rocmtune.core.backends.gemm_workload import StackGemm
from rocmtune.core.backends.stack_layers import GemmBackend, Reached, StackLayer
from rocmtune.core.hardware import stacks
from rocmtune.core.kernels.family import Family
from rocmtune.core.measure.contracts import Kernel
from rocmtune.core.session.optimization import FILES
from rocmtune.core.session.records import Discovery, Environment, Params

_ARCHITECTURES_WITHOUT = {"a4w4": ("gfx90a", "gfx942"), "bf16": (), "bf16_batched": ()}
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
        libtypes = {"bf16": ["hipblaslt", "asm", "triton"]}
        for name, table in quantised.TABLES.items():
            libtypes[name] = [*table.ck, *(["asm"] if table.asm_list else [])]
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
                yield Availability(f"AITER {name}", provider, why_not, "atom", sample, text)

    def discover(self, context: DiscoveryContext) -> Discovery:
        return gemm.discover(context, self.name)

    def log_patterns(self, result: TargetResult, export: Export) -> list[LogPattern]:
        spec = result.target.spec | result.discovery.spec
        sizes = f"{spec['M']}, N:{spec['N']}, K:{spec['K']}"
        # A shape that is padded up to the row uses it too.
        return [[f"M:{sizes}" if "B" in spec else f"padded_M: {sizes} ", "is tuned", FILES]]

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
        return winner.provider != "triton" or triton_gemm.has_the_tiles(workload, winner.params)


class AiterTritonBackend(GemmBackend):
    """This backend tunes the tiles of AITER's Triton GEMM, where a stack calls that directly."""

    name = export.TILES_BACKEND
    export_formats = export.FORMATS
    facts_model = TileFacts
    # Its tiles must be copied into AITER, where the baseline would read them too.
    is_switchable = False

    def make_family(self) -> Family:
        baseline = StackLayer("as_today")
        return Family(self.name, StackGemm.from_spec, baseline, [triton_gemm.AiterTriton()])

    def availability(self, environment: Environment) -> Iterable[Availability]:
        """Returns no row, as the bf16 table's row for `triton` covers this kernel."""
        return []

    def discover(self, context: DiscoveryContext) -> Discovery:
        workload = StackGemm.from_spec(context.target.spec | context.route_spec)
        facts = TileFacts(triton=triton_gemm.tile_file_of(workload))
        note = f"{workload.stack} calls AITER's Triton GEMM itself, so only its tiles are tuned"
        return Discovery(consumer=self.name, facts=facts.stored(), note=note)

    def is_reached(self, reached: Reached, gemm: StackGemm) -> bool:
        return reached.tiles == triton_gemm.CONFIG_NAME

    def stack_kernel(self, workload: StackGemm, check: LoadCheck) -> Kernel:
        _lookup_log()
        return super().stack_kernel(workload, check)

    def is_loaded(self, workload: StackGemm, check: LoadCheck) -> bool:
        return triton_gemm.has_the_tiles(workload, check.winner.params)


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
