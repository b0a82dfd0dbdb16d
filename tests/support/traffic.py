"""Builds traffic files, and the jobs that send them."""

import json
import random
from pathlib import Path

from support.servers import command_of

from rocmtune.core.serving.load import readiness
from rocmtune.core.serving.load.jobs import LoadJob, ReadyJob


def written(records, name="traffic.jsonl"):
    Path(name).write_text("".join(json.dumps(each) + "\n" for each in records))
    return name


def trace(count=400, block=16):
    """Requests like Mooncake's, four a second, of which half carry an earlier one on."""
    generator, records, fresh = random.Random(0), [], iter(range(10**6))
    for number in range(count):
        earlier = generator.choice(records)["hash_ids"] if number % 2 else []
        ids = [*earlier[:12], *(next(fresh) for _ in range(generator.randint(1, 8)))]
        lengths = {"input_length": block * len(ids), "output_length": generator.randint(1, 40)}
        records.append({"timestamp": 250 * number, **lengths, "hash_ids": ids})
    return records


def chat(number, turns=3, words=20):
    messages = [{"role": "system", "content": "Be brief, and kind. " * 10}]
    for turn in range(turns):
        messages += [
            {"role": "user", "content": f"ask{number}.{turn} " + "why " * words},
            {"role": "assistant", "content": "yes " * words},
        ]
    return {"messages": messages}


def traffic_of(limits=None, **load):
    return command_of("any {port}", load=load, limits=limits or {}).run.traffic


def job_for(server, at, **load):
    """A warm job for a stand-in, whose record then holds nothing but what the job sends."""
    run = command_of("any {port}", load=load).run
    endpoint = readiness.wait_for_a_token(ReadyJob(server.url, run, 120))
    server.seen.clear()
    return LoadJob(endpoint, run, at, is_warm=True)
