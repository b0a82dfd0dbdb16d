"""Our load generator against vLLM's benchmark client, in alternation, on one running server.

python benchmarks/client_agreement.py PORT TOKENIZER PAIRS

It needs vLLM in the same Python. Many short pairs keep a machine's drift out of the comparison.
"""

import contextlib
import io
import random
import statistics
import sys
import tempfile
from pathlib import Path

from rocmtune.core.serving.bench_results import read_sweeps
from rocmtune.core.serving.command import LOOPBACK
from rocmtune.core.serving.load import load_generator, readiness
from rocmtune.core.serving.load.jobs import Endpoint, LoadJob, ReadyJob
from rocmtune.core.session.records import Metrics
from rocmtune.core.session.server_run import ServerRun
from rocmtune.core.session.traffic import Traffic

STREAMS, INPUT_TOKENS, OUTPUT_TOKENS, REQUESTS_PER_STREAM = 4, 32, 12, 2
COMPARED = (
    "output_tok_s",
    "total_tok_s",
    "ttft_mean_ms",
    "tpot_mean_ms",
    "itl_p50_ms",
    "e2e_mean_ms",
)


def theirs(endpoint: Endpoint, tokenizer: str, seed: int) -> Metrics:
    from vllm.benchmarks import serve
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    serve.add_cli_args(parser)
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "base-url": endpoint.url,
            "model": endpoint.model,
            "tokenizer": tokenizer,
            "dataset-name": "random",
            "random-input-len": INPUT_TOKENS,
            "random-output-len": OUTPUT_TOKENS,
            "max-concurrency": STREAMS,
            "num-prompts": STREAMS * REQUESTS_PER_STREAM,
            "percentile-metrics": "ttft,tpot,itl,e2el",
            "seed": seed,
            "result-dir": folder,
        }
        flags = [f"--{name}={value}" for name, value in options.items()]
        flags += ["--ignore-eos", "--save-result", "--disable-tqdm"]
        with contextlib.redirect_stdout(io.StringIO()):
            serve.main(parser.parse_args(flags))
        return read_sweeps(list(Path(folder).glob("*.json")), gpus=1)[0].results[0].metrics


def main(port: str, tokenizer: str, count: str) -> None:
    traffic = Traffic(
        input_tokens=INPUT_TOKENS,
        output_tokens=OUTPUT_TOKENS,
        loads=(STREAMS,),
        requests_per_stream=REQUESTS_PER_STREAM,
    )
    run = ServerRun(framework="vllm", model="", command=(), traffic=traffic)
    endpoint = readiness.wait_for_a_token(ReadyJob(f"http://{LOOPBACK}:{port}", run, silence_s=600))
    assert isinstance(endpoint, Endpoint), endpoint
    # Its prompts follow from its seed, and an earlier run may have left them in the prefix cache.
    first_seed = random.randrange(1 << 30)
    pairs = [
        (
            load_generator.measure(LoadJob(endpoint, run, STREAMS)).metrics,
            theirs(endpoint, tokenizer, seed),
        )
        for seed in range(first_seed, first_seed + int(count))
    ]
    for name in COMPARED:
        ours, other = (statistics.fmean(pair[side][name] for pair in pairs) for side in (0, 1))
        error = statistics.stdev(a[name] / b[name] for a, b in pairs) / len(pairs) ** 0.5
        print(f"{name}: ours {ours:.1f}, vLLM's {other:.1f}, {ours / other - 1:+.1%} ± {error:.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
