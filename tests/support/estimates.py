"""Made-up models, and short ways of asking the estimator about them."""

import json
from pathlib import Path

from rocmtune.core.estimate.architecture import Architecture
from rocmtune.core.estimate.deployment import FRAMEWORKS, Demand, Layout
from rocmtune.core.estimate.estimator import Estimator
from rocmtune.core.estimate.simulator import Case
from rocmtune.core.estimate.system import system_named
from rocmtune.core.inputs.detection import read_model
from rocmtune.core.planning.plan import PlanRequest

DENSE = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128000,
    "torch_dtype": "bfloat16",
}
HUGE = DENSE | {"hidden_size": 16384, "intermediate_size": 53248, "num_hidden_layers": 100}
SPARSE = DENSE | {
    "model_type": "mixtral",
    "hidden_size": 4096,
    "intermediate_size": 2048,
    "num_hidden_layers": 32,
    "num_local_experts": 64,
    "num_experts_per_tok": 2,
}
DRAFTING = SPARSE | {"num_nextn_predict_layers": 1}
TINY = DENSE | {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 512,
}


def folder_of(config, name="dense"):
    folder = Path("models", name)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return f"./{folder}"


def model_of(config, weights=None):
    return Architecture(read_model(folder_of(config)), weights)


def case_of(config=DENSE, layout=None, load=16, *, weights=None, framework="vllm", **demand):
    demand = Demand(**{"input_tokens": 1024, "output_tokens": 256, "load": load} | demand)
    model = model_of(config, weights)
    return Case(model, "mi300x", FRAMEWORKS[framework], layout or Layout(8), demand)


def estimator_of(mode="empirical", framework="vllm", **options):
    return Estimator(system_named("mi300x"), FRAMEWORKS[framework], mode, **options)


def flow_of(*arguments, mode="empirical", **options):
    case = case_of(*arguments, **options)
    return estimator_of(mode, case.framework.name).simulator.flow(case)


HEADER = "model_config,gpu,framework,tp,isl,osl,concurrency"


def request_of(config=DENSE, gpus=8, **options):
    demand = options.pop("demand", Demand(2048, 256, 1))
    return PlanRequest(folder_of(config), "mi300x", gpus, demand, **options)


def true_us(m):
    return 50 + m / 2
