"""Made-up result files of vLLM's and SGLang's serving benchmarks."""

import json
from pathlib import Path

from rocmtune.core.serving.bench_results import read_sweeps

RESULT = {
    **{"backend": "sglang", "request_rate": float("inf"), "max_concurrency": None, "completed": 4},
    **{"duration": 5, "total_input_tokens": 400, "total_output_tokens": 200, "mean_tpot_ms": 20},
    **{"mean_e2e_latency_ms": 900, "median_e2e_latency_ms": 800, "std_e2e_latency_ms": 1},
}


def read(name="r.jsonl", **fields):
    Path(name).write_text(json.dumps(RESULT | fields))
    return read_sweeps([Path(name)], 1)[0]


VLLM_RESULT = {
    **{"model_id": "=m", "num_prompts": 10, "completed": 10, "request_rate": "inf"},
    **{"duration": 5, "total_input_tokens": 1000, "total_output_tokens": 500, "mean_tpot_ms": 20},
}
