"""Writes small synthetic traces in Kineto's layout."""

import gzip
import json
from pathlib import Path

from rocmtune.cli import roofline_commands
from rocmtune.core.inputs.model_config import ModelConfig
from rocmtune.core.profiles.analysis import TraceOptions, analyse
from rocmtune.core.profiles.served_model import ServedModel

BF16 = "c10::BFloat16"
MI300X = {"name": "AMD Instinct MI300X", "numSms": 304, "totalGlobalMem": 206_141_652_992}


class Kineto:
    def __init__(self, device=MI300X, **top_level):
        self.top_level = {"deviceProperties": [device], **top_level}
        self.events, self.now_us, self.ids = [], 1000.0, 0

    def event(self, category, name, duration_us=1.0, **args):
        event = {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": 1, "ts": self.now_us}
        self.events.append(event | {"dur": duration_us, "args": args})
        self.now_us += duration_us if category == "kernel" else 0.001

    def op(self, name, dims, kernels, types=None, strides=None, values=(), captured=False):
        """`kernels` maps names to durations."""
        self.ids += 1
        link = {"External id": self.ids}
        inputs = {"Input Dims": dims, "Input type": types or [BF16] * len(dims)}
        inputs |= {"Input Strides": strides or [], "Concrete Inputs": list(values)}
        self.event("cpu_op", name, **link, **inputs)
        for kernel, duration_us in kernels.items():
            self.ids += 1
            self.event(
                "cuda_runtime", "hipLaunchKernel", correlation=self.ids, kernel=kernel, **link
            )
            if not captured:
                self.event("kernel", kernel, duration_us, correlation=self.ids, **link)
        return self

    def step(self, label):
        self.event("user_annotation", label, 0.0005)
        return self

    def linear(self, m, n, k, kernels, **options):
        return self.op("aten::mm", [[m, k], [k, n]], kernels, strides=[[k, 1], [1, k]], **options)

    def replay(self, *kernels):
        self.ids += 1
        self.event("cuda_runtime", "hipGraphLaunch", correlation=self.ids)
        for kernel, duration_us in kernels:
            self.event("kernel", kernel, duration_us, correlation=self.ids)
        return self

    def write(self, path):
        data = json.dumps({**self.top_level, "traceEvents": self.events}).encode()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
        return path


def queue(path, **options):
    return roofline_commands.queue_json(analyse([Path(path)], TraceOptions(**options)))


def calls_by_shape(report):
    return {row["shape"]: (row["calls"], row["time_us"]) for row in report["rows"]}


def served(fields, **settings):
    return ServedModel(ModelConfig("config.json", json.dumps(fields)), **settings)


def vllm_label(prompts=(), contexts=()):
    """Returns vLLM's detailed label. A prompt is its new tokens and all of its tokens."""

    def sums(requests):
        terms = [(q, k, q * q, q * k) for q, k in requests] or [(0, 0, 0, 0)]
        return "{}(sq{}sk{}sqsq{}sqsk{})".format(len(requests), *map(sum, zip(*terms, strict=True)))

    tokens = sum(q for q, _ in prompts) + len(contexts)
    return f"execute_{tokens}_context_{sums(prompts)}_generation_{sums([(1, k) for k in contexts])}"
