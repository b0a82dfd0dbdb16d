"""`rocmtune bench` against NVIDIA's aiperf, in alternation, on one running server's chats.

python benchmarks/aiperf_agreement.py URL MODEL TOKENIZER PAIRS

Both must be on the PATH. Each pair has new conversations, of which both clients get the same.
"""

import json
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from rocmtune.core.serving.traffic.words import random_words

STREAMS, CONVERSATIONS, TURNS, INPUT_WORDS, OUTPUT_TOKENS = 2, 4, 3, 100, 48
# Each of our metrics, with aiperf's name and statistic.
COMPARED = {
    "output_tok_s": ("output_token_throughput", "avg"),
    "ttft_mean_ms": ("time_to_first_token", "avg"),
    "tpot_mean_ms": ("inter_token_latency", "avg"),
    "e2e_mean_ms": ("request_latency", "avg"),
    "input_tokens_mean": ("input_sequence_length", "avg"),
    "output_tokens_mean": ("output_sequence_length", "avg"),
}
Figures = dict[str, float]


def write_lines(path: Path, records: list[dict[str, object]]) -> str:
    path.write_text("".join(json.dumps(each) + "\n" for each in records))
    return str(path)


def ours(url: str, chats: list[list[str]], folder: Path) -> Figures:
    path = write_lines(folder / "ours.jsonl", [{"turns": turns} for turns in chats])
    options = ["--traffic", path, "--osl", str(OUTPUT_TOKENS), "--concurrency", str(STREAMS)]
    command = ["rocmtune", "bench", "--url", url, "--json", *options]
    found: Figures = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
    return found


def theirs(url: str, model: str, tokenizer: str, chats: list[list[str]], folder: Path) -> Figures:
    sessions: list[dict[str, object]] = [
        {"turns": [{"text": text, "output_length": OUTPUT_TOKENS} for text in turns]}
        for turns in chats
    ]
    options = {
        "url": url,
        "model": model,
        "tokenizer": tokenizer,
        "endpoint-type": "chat",
        "input-file": write_lines(folder / "theirs.jsonl", sessions),
        "custom-dataset-type": "multi_turn",
        "concurrency": STREAMS,
        "conversation-num": CONVERSATIONS,
        "extra-inputs": "ignore_eos:true",
        "artifact-dir": folder,
        "ui-type": "none",
    }
    flags = [word for name, value in options.items() for word in (f"--{name}", str(value))]
    flags += [
        "--streaming",
        "--use-server-token-count",
        "--no-gpu-telemetry",
        "--no-server-metrics",
    ]
    subprocess.run(["aiperf", "profile", *flags], check=True, stdout=subprocess.DEVNULL)
    report = json.loads((folder / "profile_export_aiperf.json").read_text())
    return {name: report[metric][statistic] for name, (metric, statistic) in COMPARED.items()}


def main(url: str, model: str, tokenizer: str, count: str) -> None:
    generator, pairs = random.Random(), []
    for _ in range(int(count)):
        chats = [
            [random_words(INPUT_WORDS, generator).strip() for _ in range(TURNS)]
            for _ in range(CONVERSATIONS)
        ]
        with tempfile.TemporaryDirectory() as name:
            pairs.append(
                (ours(url, chats, Path(name)), theirs(url, model, tokenizer, chats, Path(name)))
            )
    for metric in COMPARED:
        mine, other = (statistics.fmean(pair[side][metric] for pair in pairs) for side in (0, 1))
        error = statistics.stdev(a[metric] / b[metric] for a, b in pairs) / len(pairs) ** 0.5
        gap = f"{mine / other - 1:+.1%} ± {error:.1%}"
        print(f"{metric}: ours {mine:.1f}, aiperf's {other:.1f}, {gap}")


if __name__ == "__main__":
    main(*sys.argv[1:])
