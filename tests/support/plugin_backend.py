"""A backend from outside the tree, which $ROCMTUNE_PLUGIN adds.

Its library runs a softmax a few rows at a time, and takes that number from the JSON file that
$CHUNKS_TABLE names.
"""

import json
import os
from pathlib import Path

from rocmtune.core.backends.activation import SetVariable
from rocmtune.core.backends.backend import Availability, Backend, Facts
from rocmtune.core.backends.export import Export, ExportFormat, file_at
from rocmtune.core.kernels import registry
from rocmtune.core.kernels.family import Family
from rocmtune.core.kernels.provider import ListedProvider
from rocmtune.core.measure.contracts import Kernel
from rocmtune.core.session.records import Discovery


def rows_in_use(width):
    path = os.environ.get("CHUNKS_TABLE")
    return json.loads(Path(path).read_text()).get(str(width), 1) if path else 1


class Chunked(ListedProvider):
    def __init__(self, name):
        self.name = name

    def bind(self, workload, params, environment):
        rows = params.get("rows") or rows_in_use(workload.n)

        def run(inputs, out, workspace):
            for part, into in zip(inputs[0].split(rows), out.split(rows), strict=True):
                into.copy_(part.float().softmax(dim=-1))

        return Kernel(run)


class ChunkFacts(Facts):
    width: int


def export_table(session, results, output):
    path, winners = file_at(output, "chunks.json"), [each for each in results if each.winner]
    table = {ChunkFacts.of(each.discovery).width: each.winner.params["rows"] for each in winners}
    return Export(
        {path: json.dumps(table)},
        [SetVariable("CHUNKS_TABLE", str(path))],
        nearby_counts={each.target.id: list for each in winners},
    )


class ChunksBackend(Backend):
    name = "chunked_softmax"
    export_formats = (ExportFormat("chunks", export_table, is_checked=True),)
    facts_model = ChunkFacts
    matches_exact_shapes = True

    def make_family(self):
        def workload(spec):
            return registry.workload("softmax", spec)

        return Family(self.name, workload, Chunked("as_today"), [Chunked("rows")])

    def availability(self, environment):
        return [Availability("Chunked softmax", "rows", None, "atom")]

    def serves(self, family, stack):
        return (family, stack) == ("softmax", "atom")

    def discover(self, context):
        spec = context.target.spec
        facts = ChunkFacts(width=spec["N"]).stored()
        return Discovery(consumer=self.name, listed={"rows": [{"rows": spec["M"]}]}, facts=facts)

    def is_loaded(self, workload, check):
        return rows_in_use(workload.n) == check.winner.params["rows"]


def register_backends(backends):
    backends[ChunksBackend.name] = ChunksBackend()
