"""A short load from each public trace has that trace's lengths and reuse, as a server sees them."""

import statistics

import pytest
from support.caching_server import CachingServer
from support.traffic import job_for

from rocmtune.core.serving.load import load_generator

# These are each whole file's requests, its mean lengths, and the share of reusable prompt tokens,
# as benchmarks/traffic_replay.py counts them.
TRACES = {
    "mooncake_conversation.jsonl.gz": (12031, 12035, 342.6, 0.374),
    "azure2023_conv.csv.gz": (19366, 1155, 211.1, 0.000),
    "weka_agentic_100.jsonl.gz": (1865, 89018, 428.6, 0.909),
}


@pytest.mark.parametrize("name", TRACES)
def test_a_sample_keeps_the_mix(shared_data, name):
    requests, inputs, outputs, hit_rate = TRACES[name]
    with CachingServer(keeps_bodies=False) as server:
        job = job_for(server, 12, traffic=str(shared_data / "traffic" / name), concurrency=12)
        seen = server.seen[-load_generator.measure(job).metrics["requests"] :]
    found = {
        "inputs": statistics.fmean(each.tokens for each in seen),
        "outputs": statistics.fmean(each.body["max_tokens"] for each in seen),
    }
    print(name, len(seen), found, server.hit_rate(seen))
    assert job.run.traffic.file.requests == requests
    assert found == pytest.approx({"inputs": inputs, "outputs": outputs}, rel=0.02)
    assert server.hit_rate(seen) == pytest.approx(hit_rate, abs=0.03)
