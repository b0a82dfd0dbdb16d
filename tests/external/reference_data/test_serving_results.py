"""Our metrics, verdicts and estimates agree with benchmarks of real servers."""

import csv
import json
import random
import statistics
from array import array
from collections import defaultdict

import numpy as np
import pytest
import server_verdicts
from support.servers import command_of
from support.simulated_server import judged

from rocmtune.core.estimate import calibration, fit, results_table
from rocmtune.core.serving import bench_results
from rocmtune.core.serving.load import metrics
from rocmtune.core.serving.load.replies import Reply


def test_the_shipped_calibration_still_fits_the_published_runs(shared_data):
    rows = results_table.read_observations(
        shared_data / "serving/measured.csv", shared_data / "models"
    )
    errors = fit.errors_of(calibration.shipped(), rows)
    assert np.isfinite(errors[:, 0]).all()
    assert (np.array(fit.mean_absolute_errors(errors)) < [0.09, 0.09, 0.25]).all()


def test_the_shipped_calibration_fits_the_newer_models_and_their_drafts(shared_data):
    rows = results_table.read_observations(
        shared_data / "serving/newer_models.csv", shared_data / "models"
    )
    groups = defaultdict(list)
    for row in rows:
        groups[row.case.model.config.model_type, row.case.layout.draft_tokens].append(row)
    # That release of ATOM did not load this model's drafter; see docs/benchmarks.md.
    del groups["qwen3_5_moe_text", 3]
    assert len(groups) == 3
    for own in groups.values():
        assert max(fit.mean_absolute_errors(fit.errors_of(calibration.shipped(), own))[:2]) < 0.2


def test_our_figures_from_vllms_own_timestamps_are_its_figures(shared_data):
    path = shared_data / "serving" / "bench_vllm_0.32_cpu_detailed.json"
    theirs = json.loads(path.read_text())
    columns = ("start_times", "ttfts", "latencies", "itls", "input_lens", "output_lens")
    replies = [
        Reply(at, outputs, 200, None, at + ttft, at + latency, array("f", gaps), inputs, outputs)
        for at, ttft, latency, gaps, inputs, outputs in zip(*map(theirs.get, columns), strict=True)
    ]
    ours = metrics.summarise(replies, 1, {})
    [sweep] = bench_results.read_sweeps([path], 1)
    imported = sweep.results[0].metrics
    assert {"ttft_p50_ms", "tpot_p99_ms", "itl_mean_ms", "e2e_p99_ms", "output_tok_s"} < set(
        imported
    )
    assert {name: ours[name] for name in imported} == pytest.approx(imported, rel=1e-3)
    [legacy] = bench_results.read_sweeps([path.with_name("bench_legacy_mi355x.json")], 8)
    assert legacy.results[0].metrics["tok_s_per_gpu"] == pytest.approx(221.42409 / 8)


def test_real_nights_give_a_false_gain_in_under_a_twentieth_of_sessions(shared_data):
    noises = server_verdicts.nightly(shared_data / "serving" / "nightly_repeats.csv")
    assert len(noises) == 4
    for noise in noises.values():
        assert server_verdicts.false_gains(server_verdicts.sequential, noise, 0, 400) < 0.05


def test_real_nights_of_one_configuration_are_not_called_a_gain(shared_data):
    nights = defaultdict(list)
    with (shared_data / "serving" / "nightly_repeats.csv").open() as file:
        for row in csv.DictReader(file):
            nights[row["sweep_id"], row["concurrency"]].append(float(row["output_tok_s"]))
    run, luck, ours, naive = command_of("any {port}").run, random.Random(0), [], []
    for values in (v for v in nights.values() if len(v) >= 10):
        for _ in range(50):
            drawn = [{1: {"tok_s_per_gpu": value}} for value in luck.sample(values, 10)]
            ours.append(judged(run, drawn[:5], drawn[5:]).outcome == "faster")
            naive.append(max(luck.sample(values, 5)) > 1.01 * luck.choice(values))
    assert statistics.fmean(ours) < 0.0125 and statistics.fmean(naive) > 0.4
