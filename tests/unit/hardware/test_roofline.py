from dataclasses import replace

import pytest
from support.sessions import add_trial, add_verdict, amd_environment, new_session
from support.traces import MI300X, Kineto

from rocmtune.core.errors import InputError
from rocmtune.core.estimate.ceiling import DecodeLoad, ModelSize, decode_ceiling
from rocmtune.core.hardware import parts, probe_cache, roofline
from rocmtune.core.hardware.probe_cache import Probe, ProbeKey
from rocmtune.core.profiles import headroom
from rocmtune.core.profiles.analysis import TraceOptions, analyse
from rocmtune.core.session.ranking import LeaderboardCache
from rocmtune.core.session.records import Cost, Profile, ProfileRow, RoofLimit

MI355X = roofline.build_roof("", parts.PARTS["mi355x"])
HERE = replace(amd_environment(), name="AMD Instinct MI300X", toolchain={"hip": "7.0"})


def row(name, time_us, tflops=0.0, tb_s=0.0):
    cost = Cost(tflops * 1e6 * time_us, tb_s * 1e6 * time_us, "bf16")
    return ProfileRow(name=name, calls=1, time_us=time_us, cost=cost if tflops or tb_s else None)


def ranked(*rows):
    return headroom.rank(rows, 100, MI355X, headroom.DEFAULT_MIN_SHARE)[0]


def store_probe(environment=HERE, **fields):
    probe = Probe(
        key=ProbeKey.of(environment),
        flops={"bf16": RoofLimit(9e14, "probe")},
        streams={"read": 4.2e12, "copy": 3e12},
        **fields,
    )
    path = probe_cache.path_for(probe.key)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(probe_cache.as_json(probe))
    return path


def test_11_percent_at_30_outranks_12_percent_at_90():
    order = ranked(row("near", 12, tflops=0.9 * 2516.6), row("far", 11, tflops=0.3 * 2516.6))
    assert [(r.row.name, r.priority) for r in order] == [
        ("far", pytest.approx(0.077)),
        ("near", pytest.approx(0.012)),
    ]


def test_a_norm_at_its_bandwidth_roof_scores_0_and_stays_listed():
    (norm,) = ranked(row("norm", 20, tflops=7, tb_s=8 * 0.89))
    assert (norm.found.bound, norm.priority) == ("bandwidth", pytest.approx(0))


def test_a_moe_gemm_whose_formula_implies_68_tb_s_keeps_its_share():
    (moe,) = ranked(row("moe", 14.6, tflops=100, tb_s=68))
    assert (moe.attainment, moe.priority) == (None, pytest.approx(0.146))
    assert not roofline.is_saturated(moe.found, 0.95)


def test_the_floor_is_on_the_raw_share():
    order = ranked(row("small", 0.9), row("nearly saturated", 1.1, tb_s=7), row("unknown", 2))
    assert [(r.row.name, r.attainment is None) for r in order] == [
        ("unknown", True),
        ("nearly saturated", False),
    ]


def test_cached_data_is_not_judged_by_the_memory_roof():
    assert roofline.attainment(MI355X, Cost(1, 1e6, "bf16"), 1.0, from_memory=False) is None


def test_table_peaks_are_derated_by_the_clock_under_load_only():
    idle, busy = (
        {"utilisation_percent": 0, "clock_mhz": 95},
        {"utilisation_percent": 99, "clock_mhz": 1260},
    )
    assert roofline.sustained_clock_mhz([idle]) is None
    roof = roofline.roof_of(HERE, None, roofline.sustained_clock_mhz([idle, busy, idle, {}]))
    assert roof.flops["bf16"] == RoofLimit(pytest.approx(0.6 * 1307.4e12), "derated table")
    assert roof.bandwidth == RoofLimit(5.3e12, "table")
    assert [roofline.roof_of(HERE, None, mhz).flops["bf16"].layer for mhz in (95, 2500)] == [
        "table"
    ] * 2


def test_a_probe_comes_first_and_the_table_fills_its_gaps():
    store_probe()
    roof = roofline.roof_of(HERE, probe_cache.find(HERE), 1050)
    assert (roof.flops["bf16"], roof.bandwidth) == (
        RoofLimit(9e14, "probe"),
        RoofLimit(4.2e12, "probe"),
    )
    assert (roof.flops["fp8"].layer, roof.vendor_flops["bf16"]) == (
        "derated table",
        pytest.approx(1307.4e12),
    )


@pytest.mark.parametrize(
    "change",
    [
        {"name": "AMD Instinct MI325X"},
        {"compute_units": 152},
        {"partition": "SPX/NPS4"},
        {"toolchain": {"hip": "7.1"}},
    ],
)
def test_a_probe_is_refused_for_any_other_part_or_software(change):
    other = replace(HERE, **change)
    store_probe().rename(probe_cache.path_for(ProbeKey.of(other)))
    assert probe_cache.find(other) is None
    assert probe_cache.find(replace(HERE, name="AMD Instinct MI300X VF"))


def test_a_damaged_cache_falls_back_to_the_table():
    store_probe().write_text("{")
    assert roofline.roof_of(HERE, probe_cache.find(HERE)).bandwidth.layer == "table"


def test_a_trace_is_judged_by_its_own_machines_roof(tmp_path):
    def layer(trace, **options):
        path = trace.linear(8, 8, 8, {"gemm": 1}).write(tmp_path / "trace.json")
        roof = analyse([path], TraceOptions(**options)).profile.roof
        return roof.part, roof.bandwidth.layer

    probe_path = store_probe(host="node-1")
    mi210 = {"name": "AMD Instinct MI210", "numSms": 104, "totalGlobalMem": 64 << 30}
    assert layer(Kineto(host_name="node-1")) == ("MI300X", "probe")
    assert (
        layer(Kineto(host_name="node-2"))
        == layer(Kineto(MI300X | {"name": ""}))
        == ("MI300X", "table")
    )
    assert layer(Kineto(mi210, host_name="node-1")) == ("MI210", "table")
    assert layer(Kineto(MI300X | {"name": "", "numSms": 256}), gpu="mi355x")[0] == "MI355X"
    with pytest.raises(InputError, match="says that it is from MI300X"):
        layer(Kineto(), gpu="mi355x")
    assert layer(Kineto(), probe=probe_path) == ("MI300X", "probe")
    with pytest.raises(InputError, match=r"a probe of MI300X .* the trace is from MI210"):
        layer(Kineto(mi210), probe=probe_path)


@pytest.mark.parametrize(
    ("name", "units", "memory_gib", "expected"),
    [
        ("AMD Instinct MI308X OAM", 80, 192, "MI308X"),
        ("", 304, 256, "MI325X"),
        ("", 256, 288, None),  # MI350X or MI355X
        ("NVIDIA H100 80GB HBM3", 132, 80, "H100"),
        ("NVIDIA H100 PCIe", 114, 80, None),
        ("NVIDIA GH200 480GB", 132, 96, None),
    ],
)
def test_parts_are_identified_or_left_unknown(name, units, memory_gib, expected):
    assert getattr(parts.identify(name, units, memory_gib << 30), "name", None) == expected


def test_a_partition_has_its_share_of_the_peak():
    roof = roofline.roof_of(replace(HERE, compute_units=38), None)
    assert (roof.part, roof.flops["bf16"].value) == (
        "MI300X (38 CUs)",
        pytest.approx(1307.4e12 / 8),
    )


def test_the_decode_ceiling_of_hyperlooms_worked_example():
    size = ModelSize(
        3e9, 58e9, 128, 8, {"bf16": 3.3e9}, lambda tokens, _: tokens * 48 * 2 * 4 * 128 * 2
    )
    found = decode_ceiling(size, DecodeLoad(1, 64, 256, 256), MI355X)
    assert (found.tok_s, found.bound) == (pytest.approx(7293, rel=0.001), "bandwidth")
    assert (
        decode_ceiling(
            size, DecodeLoad(1, 10**6, 1, 1), replace(MI355X, bandwidth=RoofLimit(1e15, "probe"))
        ).bound
        == "compute"
    )


@pytest.mark.parametrize(
    ("outcome", "profiled_call_us", "saving_us", "tuned_us"),
    [
        ("faster", 30, 4 * 15 / 2, 10),
        ("faster", 12, 4 * 2 / 2, 10),  # The baseline took 20 here, but only 12 in the profile.
        ("faster", 8, 0, 10),
        ("inconclusive", 30, 0, None),
    ],
)
def test_only_confirmed_and_attainable_savings_are_projected(
    tmp_path, outcome, profiled_call_us, saving_us, tuned_us
):
    writer = new_session(tmp_path)
    session, target = writer.session, writer.session.targets[1]
    session.run.roof = MI355X
    gemm = ProfileRow(
        name="gemm", calls=4, time_us=4 * profiled_call_us, family="gemm", spec=target.spec
    )
    writer.save(
        Profile(source="", roof=MI355X, total_us=500, steps=2, min_share=0, rows=[gemm], notes=[])
    )
    add_trial(writer, 21, 21, is_baseline=True)
    add_verdict(writer, add_trial(writer, 9, 9), outcome, speedup=2)

    assert headroom.saving_per_step_us(session, LeaderboardCache(session)) == saving_us
    (entry,) = headroom.entries(session, LeaderboardCache(session))
    assert (entry.time_us, entry.tuned_time_us) == (20, tuned_us)
    assert entry.found == roofline.attainment(MI355X, target.cost, tuned_us or 20)
