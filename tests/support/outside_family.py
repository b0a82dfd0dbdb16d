"""A plug-in that adds a whole kernel family, `scale`, which multiplies each column by a weight."""

import os
from dataclasses import dataclass

from rocmtune.core.kernels import tensors
from rocmtune.core.kernels.family import Family
from rocmtune.core.kernels.provider import Provider
from rocmtune.core.kernels.space import Space
from rocmtune.core.kernels.torch_routes import TorchBaseline
from rocmtune.core.measure.contracts import Kernel, Workload


@dataclass(frozen=True)
class Scale(Workload):
    rows: int
    width: int
    negate: bool

    @property
    def input_bytes(self):
        return 2 * (self.rows + 1) * self.width

    @property
    def output_shape(self):
        return self.rows, self.width

    @property
    def output_dtype(self):
        return tensors.torch_dtype("bf16")

    def make_inputs(self, generator):
        shapes = self.output_shape, (self.width,)
        return [tensors.normal(generator, self.output_dtype, *shape) for shape in shapes]

    def reference(self, inputs):
        return inputs[0].float() * inputs[1].float() * (-1 if self.negate else 1)


def in_torch(scale, inputs):
    return [inputs[0] * (-inputs[1] if scale.negate else inputs[1])]


class ByRows(Provider):
    name = "by_rows"
    revision = 1

    def space(self, scale, environment):
        return Space({"step": (1, 4)})

    def bind(self, scale, params, environment):
        def run(inputs, out, workspace):
            for x, y in zip(*(t.split(params["step"]) for t in (inputs[0], out)), strict=True):
                y.copy_(in_torch(scale, [x, inputs[1]])[0])

        return Kernel(run)


def register(families):
    if "ONLY_THE_OUTSIDE_FAMILY" in os.environ:  # The others have a self-test of their own.
        for family in families.nameable():
            family.selftest_shapes = {}
    families["scale"] = Family(
        "scale",
        lambda spec: Scale(spec["rows"], spec["width"], spec["negate"]),
        TorchBaseline(in_torch),
        [ByRows()],
        sizes=("rows", "width"),
        options={"negate": False},
        selftest_shapes={"scale": "scale:rows=19,width=72"},
    )
