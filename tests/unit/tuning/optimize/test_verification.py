"""Which changes are kept, on servers that are only a formula; and how the time is divided."""

import math
import random
from dataclasses import replace

import pytest
from support.gates import score_on, sums
from support.servers import launch_of, model_folder, server_session
from support.simulated_server import NODE, figures, simulate

from rocmtune.core.serving.load import agreement
from rocmtune.core.serving.run_config import describe
from rocmtune.core.session.optimization import PHASES, VERIFYING, Change, Phase
from rocmtune.core.session.records import Answer, LoadResult
from rocmtune.core.tuning.optimize import changes, gate_scores, time_plan, wording
from rocmtune.core.tuning.optimize.checks import is_a_timed_audit
from rocmtune.core.tuning.optimize.facts import SettingsFacts, VerifyFacts
from rocmtune.core.tuning.optimize.time_plan import OutOfTimeError
from rocmtune.core.tuning.optimize.verification import Verification
from rocmtune.core.tuning.server import gate_checks
from rocmtune.core.tuning.server.budget import typical_launch_s

LAUNCH_S = 300


class Killed(BaseException):
    pass


def answers(noise=0.0, seed=0, *, as_text=False, repeats=1, stray=False):
    """Greedy replies of a made-up model whose logits have that much noise."""
    luck, found = random.Random(seed), []
    for prompt in list(range(24)) * repeats:
        tokens, likeliest = [], []
        for _ in range(12):
            truth = random.Random(f"{prompt} {tokens}")
            logits = {f" t{i}": truth.gauss(0, 3) + luck.gauss(0, noise) for i in range(30)}
            total = math.log(sum(map(math.exp, logits.values())))
            leaders = sorted(logits, key=logits.get, reverse=True)[:5]
            tokens.append(leaders[stray])
            likeliest.append({name: logits[name] - total for name in leaders})
        found.append(Answer(prompt, tokens, [] if as_text else likeliest))
    return found


RIGHT, WRONG = answers(), answers(1.0)


def session_of(
    folder, names, phases=VERIFYING, command="vllm serve {} -tp 8", gate=None, **settings
):
    tables = {"server": {"command": command.format(model_folder())}, "accuracy": gate or {}}
    writer = server_session(folder, tables, NODE, **settings)
    writer.save(*(Phase(name=name) for name in phases))
    for name in names:
        setting, _, value = name.partition("=")
        writer.save(Change(name=name, source="operator", params={setting: value or 1}))
    return writer


def verify(
    writer,
    speed_of,
    *,
    noise=0.01,
    seed=0,
    launches=None,
    is_killed=False,
    lost=None,
    audit_s=LAUNCH_S,
):
    """`speed_of` takes the changes' names, and gives a factor, `lies` or `fails`.

    `lost` gives the number of the accuracy gate's questions that a change loses, by its name.
    """
    session, luck = writer.session, random.Random(seed)
    phase = session.phases["verify"]
    phase.budget_s = launches and launches * LAUNCH_S

    def launch(check):
        if phase.left_s < LAUNCH_S:
            raise OutOfTimeError
        applied = [session.changes[each] for each in check.change_ids]
        speed = speed_of({each.name for each in applied})
        if speed == "fails":
            check.failure = "HIP out of memory"
        elif check.stage == "audit":
            check.answers = dict.fromkeys((8, 16), WRONG if speed == "lies" else RIGHT)
            check.signs_seen = {e.id: int(e.name != "UNUSED") for e in applied if e.signs}
        is_timed = check.stage in ("each", "whole") or is_a_timed_audit(session, check)
        if is_timed and not check.failure:
            check.results = [LoadResult(16, figures(16, speed * luck.lognormvariate(0, noise)))]
        if not check.failure and gate_scores.is_to_be_scored(session, check):
            forgotten = sum((lost or {}).get(each.name, 0) for each in applied)
            check.score = score_on(session.server_target.server.accuracy, forgotten)
        check.wall_s = audit_s if check.stage == "audit" else LAUNCH_S
        phase.spent_s += check.wall_s
        writer.save(check)
        if is_killed:
            raise Killed
        yield

    while phase.is_open:
        try:
            list(Verification(writer, launch).run())
            phase.state = "done"
        except Killed:
            pass
    return {each.name: (each.state, each.reason) for each in session.changes.values()}


def planted(names):
    if "CORRUPTS" in names:
        return "lies"
    return "fails" if "CRASHES" in names else 1.2 ** ("GAINS" in names) * 0.8 ** ("SLOWS" in names)


def test_only_the_real_gain_is_kept_and_a_kill_after_every_launch_changes_nothing(tmp_path):
    names = ["IDLE", "CORRUPTS", "GAINS", "CRASHES", "SLOWS", "UNUSED"]
    outcomes = []
    for is_killed in (False, True):
        writer = session_of(tmp_path / str(is_killed), names)
        writer.session.changes[6].signs = [["is tuned"]]
        fates = verify(writer, planted, is_killed=is_killed)
        outcomes.append((fates, len(writer.session.checks), wording.verdict_of(writer.session)))
    assert outcomes[0] == outcomes[1]
    assert [name for name, (state, _) in fates.items() if state == "kept"] == ["GAINS"]
    assert "it harms answers" in fates["CORRUPTS"][1] and "out of memory" in fates["CRASHES"][1]
    assert "is slower" in fates["SLOWS"][1] and "no use of it" in fates["UNUSED"][1]
    verdict = outcomes[0][2]
    assert verdict.speedup_low < 1.2 < verdict.speedup_high


def test_a_change_that_does_nothing_is_all_but_never_kept_however_noisy_the_server(tmp_path):
    kept = 0
    for seed in range(60):
        writer = session_of(tmp_path / str(seed), ["IDLE", "ALSO_IDLE"])
        verify(writer, lambda _: 1.0, noise=0.06, seed=seed)
        kept += bool(changes.kept(writer.session))
        assert wording.outcome_text(writer.session).startswith("nothing") != bool(
            changes.kept(writer.session)
        )
        writer.close()
    assert kept <= 3


def test_launches_alternate_so_that_a_drift_favours_neither(tmp_path):
    writer = session_of(tmp_path, ["GAINS"])
    verify(writer, planted)
    sides = [bool(e.change_ids) for e in writer.session.checks.values() if e.stage != "audit"]
    assert sides == [False, True, True, False, False, True]


def after_a_search(folder, speed, space, leader):
    """Returns a session whose search has tried the whole space, with the leader's as changes."""
    writer = simulate(folder, speed, 0.002, {"space": space}, strategy="grid", server_finalists=1)
    writer.save(Phase(name="settings", state="done"), Phase(name="verify"))
    SettingsFacts(loads=[16]).add_to(writer.session.phases["settings"])
    writer.save(*(Change(name=n, source="settings", params={n: v}) for n, v in leader.items()))
    return writer


AITER, TOKENS, SEQS = "VLLM_ROCM_USE_AITER", "--max-num-batched-tokens", "--max-num-seqs"


def searched_speed(by_role):
    return 1.2 ** by_role["aiter"] * 1.15 ** (by_role["max_batched_tokens"] == 4096)


def verified_speed(names):
    return 1.2 ** (AITER in names) * 1.15 ** (TOKENS in names)


def test_settings_that_the_search_has_shown_to_gain_are_proven_in_six_launches(tmp_path):
    space = {"aiter": [0, 1], "max_batched_tokens": ["default", 4096]}
    writer = after_a_search(tmp_path, searched_speed, space, {AITER: 1, TOKENS: 4096})
    fates = verify(writer, verified_speed)
    assert set(fates.values()) == {("kept", "2 changes were timed as one")}
    assert len(writer.session.checks) == 2 * wording.verdict_of(writer.session).pairs <= 6


def test_a_setting_that_the_search_has_not_shown_to_gain_is_still_timed_alone(tmp_path):
    space = {"aiter": [0, 1], "max_batched_tokens": ["default", 4096], "max_seqs": ["default", 512]}
    writer = after_a_search(tmp_path, searched_speed, space, {AITER: 1, SEQS: 512, TOKENS: 4096})
    assert kept_of(verify(writer, verified_speed)) == {AITER, TOKENS}
    assert VerifyFacts.of(writer.session).groups == [(1, 3), (2,)]


def test_an_audit_with_logging_for_a_table_is_no_part_of_the_proof(tmp_path):
    writer = after_a_search(tmp_path, searched_speed, {"aiter": [1]}, {AITER: 1})
    writer.session.changes[1].signs = [["is tuned"]]
    assert kept_of(verify(writer, verified_speed)) == {AITER}
    assert len(writer.session.checks) == 2 + 2 * wording.verdict_of(writer.session).pairs


def test_a_server_is_launched_only_until_its_own_comparison_has_ended(tmp_path):
    writer = session_of(tmp_path, ["LARGE", "SMALL"])
    fates = verify(writer, lambda names: 1.5 ** ("LARGE" in names) * 1.04 ** ("SMALL" in names))
    timed = [e.change_ids for e in writer.session.checks.values() if e.stage != "audit"]
    assert kept_of(fates) == {"LARGE", "SMALL"}
    assert timed.count([2]) <= 3 and timed.count([]) <= 3 and timed.count([1]) > 3


def test_a_proven_whole_is_kept_if_no_time_is_left_to_prove_it_without_an_idle_change(tmp_path):
    writer = session_of(tmp_path, ["IDLE", "GAINS"])
    VerifyFacts(groups=[(1,), (2,)]).add_to(writer.session.phases["verify"])
    fates = verify(writer, planted, noise=0.002, launches=13)
    assert kept_of(fates) == {"IDLE", "GAINS"} and "no time was left" in fates["IDLE"][1]
    assert writer.session.phases["verify"].was_short_of_time


def test_changes_that_stand_in_for_each_other_are_not_all_dropped(tmp_path):
    def speed_of(names):
        return 1.2 ** bool(names & {"A", "B"}) * 1.1 ** ("C" in names)

    writer = session_of(tmp_path, ["A", "B", "C"])
    fates = verify(writer, speed_of)
    assert fates["A"] == fates["B"] == ("kept", "it gains only together with other changes")
    assert wording.verdict_of(writer.session).speedup == pytest.approx(1.32, rel=0.02)


def test_a_change_that_another_needs_stays_and_no_incoherent_server_is_launched(tmp_path):
    backend, aiter = "--attention-backend=ROCM_AITER_FA", "VLLM_ROCM_USE_AITER"

    def speed_of(names):
        assert backend not in names or aiter in names
        if "CORRUPTS" in names:
            return "lies"
        return (
            "fails"
            if "BIG" in names and "ROOM" not in names
            else 1.2 ** len(names & {backend, "BIG"})
        )

    fates = verify(session_of(tmp_path, [backend, "BIG", "CORRUPTS", aiter, "ROOM"]), speed_of)
    assert [name for name, (state, _) in fates.items() if state != "kept"] == ["CORRUPTS"]
    assert fates["ROOM"][1] == "the server fails without it"


@pytest.mark.parametrize(
    ("launches", "fate"),
    [
        (7, ("dropped", "it was not verified in the time")),
        (12, ("kept", "2 changes were timed as one")),
        (21, ("dropped", "its gain is not proven")),
    ],
)
def test_short_time_coarsens_the_verdict_and_is_never_overrun(tmp_path, launches, fate):
    writer = session_of(tmp_path, ["IDLE", "GAINS"])
    fates = verify(writer, planted, launches=launches, seed=2)
    assert fates["IDLE"][0] == fate[0] and (launches > 20 or fates["IDLE"] == fate)
    assert len(writer.session.checks) <= launches
    assert bool(wording.verdict_of(writer.session)) == (launches > 7)
    assert (wording.change_cells(writer.session.changes[1])[1] == "unverified") == (launches == 7)


def test_slow_audits_do_not_keep_the_first_pair_from_being_timed(tmp_path):
    writer = session_of(tmp_path, ["GAINS"])
    verify(writer, planted, launches=9, audit_s=3 * LAUNCH_S)
    assert any(check.stage == "each" for check in writer.session.checks.values())


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize(
    ("own_noise", "ours", "is_harmed"),
    [
        (0, {"noise": 0.03}, False),
        (0, {"noise": 0.03, "repeats": 8}, False),
        (0, {"noise": 1.5}, True),
        (0, {"stray": True}, True),
        (1.5, {"noise": 1.5}, False),
    ],
)
def test_answers_are_judged_against_the_baselines_own_variation(
    as_text, own_noise, ours, is_harmed
):
    baseline = {streams: answers(own_noise, streams, as_text=as_text) for streams in (8, 16)}
    passes = {8: baseline[8], 16: answers(seed=99, as_text=as_text, **ours)}
    assert agreement.compare(passes, [baseline], 0.06).is_harmed == is_harmed


def test_replies_that_are_cut_short_are_harmed():
    cut = [replace(each, tokens=each.tokens[:3], likeliest=each.likeliest[:3]) for each in RIGHT]
    assert agreement.compare({8: cut}, [{8: RIGHT}], 0.06).is_harmed


def test_a_night_is_divided_by_expected_gain_and_what_one_phase_leaves_goes_on(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("rocmtune.core.hardware.stacks.unavailability_reason", lambda stack: None)
    session = session_of(tmp_path, [], PHASES, time_s=8 * 3600).session
    plan, launch_s = time_plan.divide(session), typical_launch_s(session)
    assert sum(filter(None, plan.values())) == pytest.approx(time_plan.left_s(session))
    assert plan["settings"] == pytest.approx(4 * plan["kernels"])
    assert plan["verify"] > 20 * launch_s and plan["profile"] > launch_s

    session.phases["settings"].state = "skipped"
    assert time_plan.divide(session)["kernels"] > plan["kernels"] + plan["settings"]
    monkeypatch.setattr(
        "rocmtune.core.hardware.stacks.unavailability_reason", lambda stack: "no vllm"
    )
    assert time_plan.divide(session)["kernels"] == 0


def test_the_time_to_answer_the_prompts_is_set_aside_on_a_slow_server(tmp_path):
    def plan_at(ttft_ms):
        command = "llama-server -m {}"
        writer = session_of(tmp_path / str(ttft_ms), [], PHASES, command, time_s=600)
        launch = launch_of(1, {4: figures(4, 1) | {"ttft_mean_ms": ttft_ms}}, "coarse")
        writer.session.trials[1].state, launch.wall_s = "complete", 10
        writer.save(launch)
        return time_plan.divide(writer.session)

    quick, slow = plan_at(0), plan_at(6000)
    # Three checks, each of 24 prompts four and then two at a time, and six timed launches.
    assert slow["verify"] > 3 * (6 + 12) * 6 + 6 * 10 > quick["verify"]


def test_a_wide_interval_is_called_noise_and_not_a_lack_of_gain(tmp_path):
    for seed in range(4):
        writer = session_of(tmp_path / str(seed), ["IDLE"], confirm_rounds=1)
        assert "too noisy to tell" in verify(writer, planted, noise=0.5, seed=seed)["IDLE"][1]


@pytest.mark.parametrize(
    ("phase", "fields", "cause"),
    [
        ("settings", {"was_short_of_time": True}, "the search was skipped for lack of time"),
        (
            "baseline",
            {"was_short_of_time": True},
            "the time ran out before the baseline was measured",
        ),
        ("verify", {"is_skipped_by_operator": True}, "the verification was skipped"),
    ],
)
def test_what_was_never_tried_does_not_read_as_a_result(tmp_path, phase, fields, cause):
    session = session_of(tmp_path, [], PHASES).session
    for each in session.phases.values():
        each.state = "done"
    session.phases[phase] = replace(session.phases[phase], state="skipped", **fields)
    assert wording.outcome_text(session) == f"nothing is proven faster: {cause}"


def test_an_idle_change_is_not_kept_because_noise_hid_the_gain_of_another(tmp_path):
    kept = []
    for seed in range(30):
        writer = session_of(tmp_path / str(seed), ["GAINS", "IDLE"], margin=0.25, confirm_rounds=1)
        verify(writer, lambda names: 2.0 ** ("GAINS" in names), noise=0.2, seed=seed)
        kept += [change.name for change in changes.kept(writer.session)]
        writer.close()
    assert kept.count("GAINS") >= 15 and kept.count("IDLE") <= 1


FP8, KV = "--quantization=fp8", "--kv-cache-dtype=fp8"


def each_gains(names):
    return "lies" if "CORRUPTS" in names else 1.2 ** len(names - {"IDLE"})


def kept_of(fates):
    return {name for name, (state, _) in fates.items() if state == "kept"}


@pytest.mark.parametrize("is_killed", [False, True])
def test_the_gate_drops_only_the_lossy_change_that_loses_accuracy(tmp_path, is_killed):
    writer = session_of(tmp_path, [FP8, "GAINS", KV], gate={"questions": sums()})
    fates = verify(writer, each_gains, lost={FP8: 80, KV: 3}, is_killed=is_killed)
    assert kept_of(fates) == {"GAINS", KV}
    assert "does not pass the accuracy gate: 72.0% " in fates[FP8][1]
    accuracy = wording.verdict_of(writer.session).accuracy
    assert (accuracy.score.value, accuracy.baseline_score.value) == (0.797, 0.8)


def test_lossy_changes_that_pass_alone_are_not_kept_together_if_their_sum_fails(tmp_path):
    writer = session_of(tmp_path, [FP8, KV], gate={"questions": sums(4000)})
    assert kept_of(verify(writer, each_gains, lost={FP8: 45, KV: 45})) == {FP8}


def test_what_is_left_without_an_idle_change_passes_the_gate_itself(tmp_path):
    writer = session_of(tmp_path, [FP8, "IDLE"], gate={"questions": sums()})
    assert kept_of(verify(writer, each_gains)) == {FP8}
    assert [1] in [check.change_ids for check in writer.session.checks.values() if check.score]


def test_the_gate_does_not_excuse_a_change_that_is_not_lossy(tmp_path):
    writer = session_of(tmp_path, ["CORRUPTS", FP8], gate={"questions": sums()})
    fates = verify(writer, each_gains)
    assert kept_of(fates) == {FP8} and "it harms answers" in fates["CORRUPTS"][1]


def test_without_a_lossy_change_nothing_is_scored(tmp_path):
    writer = session_of(tmp_path, ["GAINS"], gate={"questions": sums()})
    assert kept_of(verify(writer, each_gains)) == {"GAINS"}
    assert not any(check.score for check in writer.session.checks.values())


@pytest.mark.parametrize(
    ("count", "max_loss", "kept"), [(1000, "10%", {FP8}), (1001, "10%", {FP8}), (1001, "2%", set())]
)
def test_another_gate_judges_the_changes_again(tmp_path, count, max_loss, kept):
    writer = session_of(
        tmp_path, [FP8], gate={"questions": sums(), "max_loss": "2%" if kept else "10%"}
    )
    assert kept_of(verify(writer, each_gains, lost={FP8: 40})) == {FP8} - kept
    gate = {"questions": sums(count), "max_loss": max_loss}
    run = describe(None, {"server": {"command": "vllm serve m"}, "accuracy": gate}).run
    assert gate_checks.adopt(writer, writer.session.server_target, run.accuracy)
    gate_scores.verify_again(writer)
    assert kept_of(verify(writer, each_gains, lost={FP8: 40})) == kept
