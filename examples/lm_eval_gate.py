"""Scores a server with lm-evaluation-harness, as the command of an accuracy gate.

Run it with a Python that has `lm-eval[api]`. Every option that it does not know goes to lm_eval:

    [accuracy]
    command = "python examples/lm_eval_gate.py {url} {model} --tasks gsm8k"

It prints each question's score, so that rocmtune can compare two servers in pairs.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path


def model_options(options: argparse.Namespace) -> list[str]:
    """Returns the options that point lm_eval at the server."""
    route = "chat/completions" if options.chat else "completions"
    arguments = {
        "base_url": f"{options.url}/v1/{route}",
        "model": options.model,
        "num_concurrent": options.concurrency,
        # A task that only generates text needs no tokenizer, and so no access to a model hub.
        "tokenizer_backend": "huggingface" if options.tokenizer else "none",
        "tokenizer": options.tokenizer,
        "timeout": 1800,
    }
    kind = ["local-chat-completions", "--apply_chat_template"]
    return [
        *("--model", *(kind if options.chat else ["local-completions"])),
        *("--model_args", json.dumps(arguments | options.model_args)),
    ]


def scores_in(folder: Path, metric: str | None, filter_name: str | None) -> dict[str, float]:
    """Returns each question's score from lm_eval's samples, by default its task's first one."""
    scores: dict[str, float] = {}
    for path in sorted(folder.rglob("samples_*.jsonl")):
        task = path.stem.removeprefix("samples_").rpartition("_")[0]
        with path.open(encoding="utf-8") as lines:
            samples = [json.loads(line) for line in lines]
        wanted = filter_name or samples[0]["filter"]
        filters = list(dict.fromkeys(each["filter"] for each in samples))
        if wanted not in filters:
            sys.exit(f"{task} has no filter {wanted}; it has {', '.join(filters)}")
        for sample in (each for each in samples if each["filter"] == wanted):
            name = metric or sample["metrics"][0]
            score = sample[name] if name in sample["metrics"] else None
            if not isinstance(score, int | float) or not 0 <= score <= 1:
                sys.exit(
                    f"{task} does not score each question from 0 to 1 by {name}; give --metric "
                    f"one that does, of {', '.join(sample['metrics'])}"
                )
            # A question that a task lists twice is no further evidence, so it counts once.
            scores.setdefault(f"{task}/{sample['doc_hash'][:16]}", float(score))
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("url")
    parser.add_argument("model")
    parser.add_argument("--chat", action="store_true", help="use the server's chat template")
    parser.add_argument("--concurrency", type=int, default=32, help="questions asked at once")
    parser.add_argument("--tokenizer", help="for tasks that are scored by log-likelihood")
    parser.add_argument("--metric", help="a metric for which more is better [the task's first]")
    parser.add_argument("--filter", help="such as flexible-extract [the task's first]")
    parser.add_argument("--model_args", type=json.loads, default={}, help="more of them, as JSON")
    options, passed_on = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "lm_eval", *model_options(options), *passed_on]
        command += ["--log_samples", "--output_path", folder]
        if status := subprocess.run(command, stdout=sys.stderr, check=False).returncode:
            sys.exit(status)
        scores = scores_in(Path(folder), options.metric, options.filter)
    if not scores:
        sys.exit("lm_eval scored no question; check --tasks")
    sys.stdout.write(json.dumps({"scores": scores}) + "\n")


if __name__ == "__main__":
    main()
