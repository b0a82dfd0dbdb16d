"""A recording shows at each time what its session had then, and ends as the stored session."""

import hashlib
import shutil
import sqlite3

import pytest
from support.sessions import add_trial, new_session

from rocmtune.core.client.commands import Control, Undo
from rocmtune.core.engine import controls
from rocmtune.core.errors import InputError
from rocmtune.core.playback.player import Player
from rocmtune.core.playback.recording import Recording
from rocmtune.core.playback.timeline import Timeline
from rocmtune.core.session import store
from rocmtune.core.session.records import Measurement
from rocmtune.core.tuning.modes import view_of
from rocmtune.sample_sessions import recorded_sessions

every_sample = pytest.mark.parametrize("folder", recorded_sessions(), ids=lambda path: path.name)


def steps_of(recording):
    at = recording.timeline.start
    while at < recording.timeline.end:
        recording.go_to(at)
        yield at
        at = recording.step_from(at, 1)


@every_sample
def test_nothing_is_shown_before_the_store_had_it(folder):
    recording, stored = Recording(folder), store.load(folder)
    session, measurements = recording.session, store.measurements_of(folder)
    with sqlite3.connect(f"file:{folder / 'session.db'}?immutable=1", uri=True) as connection:
        sensed = [row[0] for row in connection.execute("SELECT taken_at FROM reading")]
    assert not session.verdicts and session.run.elapsed_s == 0
    for at in steps_of(recording):
        taken = {(each.trial_id, each.stage) for each in measurements if each.taken_at <= at}
        assert {(t.id, stage) for t in session.trials.values() for stage in t.results} <= taken
        assert all((trial_id, "confirm") in taken for trial_id in session.verdicts)
        assert all(event.taken_at <= at for event in session.events)
        shown = {each.taken_at for device in session.readings.values() for each in device}
        assert shown <= {each for each in sensed if each <= at}
        for launch in session.launches.values():
            assert launch.started_at <= at
            has_ended = launch.started_at + stored.launches[launch.id].wall_s <= at
            assert has_ended or not (launch.results or launch.log_tail)
        assert session.state == "running" and session.now == at
    # Nor is anything held back until the end.
    assert session.verdicts == stored.verdicts and session.trials == stored.trials


@every_sample
def test_a_view_follows_a_recording_both_ways_and_the_store_stays_as_it_is(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    recording = Recording(copy)
    view, timeline = view_of(recording.session), recording.timeline
    times = [timeline.time_at(timeline.length_s * tenth / 10) for tenth in range(10)]

    def shown_at(at):
        recording.go_to(at)
        return view.status_text()

    forwards = list(map(shown_at, times))
    assert len(set(forwards)) == len(times)
    assert shown_at(timeline.end) == view_of(store.load(copy)).status_text()
    assert list(map(shown_at, reversed(times))) == forwards[::-1]
    digests = {hashlib.sha256((e / "session.db").read_bytes()).digest() for e in (copy, folder)}
    assert len(digests) == 1 and not list(copy.glob("session.db?*"))


def test_controls_and_their_undoing_come_at_their_own_times(tmp_path):
    writer = new_session(tmp_path)
    trials = [add_trial(writer, is_baseline=True), add_trial(writer)]

    def measure(trial, stage, time_us):
        trial.state, trial.results[stage] = "complete", {"time_us": time_us}
        fields = {"samples": [time_us], "conditions": {}, "devices": []}
        writer.save(
            trial,
            Measurement(trial_id=trial.id, stage=stage, metrics=trial.results[stage], **fields),
        )

    def seen(session):
        trial = session.trials.get(2)
        rules = [rule.pruned for rule in session.rules.values()]
        return session.run.paused, any(rules), trial and (trial.pinned, trial.metrics["time_us"])

    measure(trials[0], "coarse", 10.0)
    measure(trials[1], "coarse", 9.0)
    lived = [(False, False, None), seen(writer.session)]
    for step in (
        Control("pin", trial_id=2),
        Control("pause"),
        Control("resume"),
        Control("unpin", trial_id=2),
        Undo(),
        Control("prune", rule="block_m=16"),
        Undo(),
        None,
    ):
        controls.carry_out(writer, step) if step else measure(trials[1], "precise", 8.0)
        lived.append(seen(writer.session))
    writer.log("the end")
    writer.close()

    recording = Recording(tmp_path)
    played = [seen(recording.session) for _ in steps_of(recording)]
    assert [
        now for before, now in zip([None, *played], played, strict=False) if now != before
    ] == lived


def test_a_night_in_which_the_session_was_stopped_is_left_out_and_a_long_launch_is_not():
    timeline = Timeline([(1, 0), (2, 300), (3, 310), (4, 40_000), (5, 40_010)], elapsed_s=325)
    assert timeline.length_s == 320
    assert [timeline.time_at(each) for each in (150, 315)] == [150, 40_005]


def test_a_write_with_no_time_of_its_own_is_never_early():
    timeline = Timeline([(2, 10), (6, 20), (7, 5), (9, 30)], elapsed_s=20)
    assert [timeline.moment_of(revision)[0] for revision in (1, 3, 7, 8, 10)] == [
        10,
        20,
        20,
        30,
        30,
    ]


def test_a_player_keeps_its_speed_pauses_and_plays_again():
    [folder] = [each for each in recorded_sessions() if each.name.endswith("llama-cpp-cpu")]
    clock = [0.0]
    player = Player(Recording(folder), lambda: clock[0])

    def position_after(seconds):
        clock[0] += seconds
        player.advance()
        return round(player.position_s)

    assert (player.speed, position_after(5), position_after(2)) == (20, 0, 40)
    player.change_speed(1)
    assert position_after(1) == 90
    player.toggle()
    assert position_after(100) == 90
    player.toggle()
    assert position_after(100) == round(player.timeline.length_s) and player.has_ended
    player.toggle()
    assert position_after(1) == 50


def test_a_session_that_has_measured_nothing_says_so(tmp_path):
    new_session(tmp_path).close()
    with pytest.raises(InputError, match="nothing to play"):
        Recording(tmp_path)
