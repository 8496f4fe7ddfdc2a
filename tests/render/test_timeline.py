import json
from itertools import pairwise

import pytest
from timelines import CALL, LOAD, READ, SAVE, TURN, made_up_recording, slow_loop

import jaxinspect as ji


def test_the_kinds_and_lines_are_summed_and_the_summary_leads_with_the_largest():
    recording = made_up_recording(overhead=0.001)
    timeline = recording.timeline

    kinds = {"python": 0.8, "waiting": 0.4, "dispatch": 0.2, "compiling": 0.15, "tracing": 0.05}
    assert timeline.by_kind == pytest.approx(kinds | {"eager": 0, "transfer": 0})
    assert [x.location for x in timeline.by_line[:3]] == [LOAD, READ, SAVE]
    assert (timeline.overhead_s, timeline.device_busy_s) == pytest.approx((0.1, 0.4))
    assert str(recording).startswith("python 50% of 1.6 s · ")
    assert "train.py:2 python 500 ms 31% batch = load(" in " ".join(str(timeline).split())
    assert "(jaxinspect 40%)" in str(made_up_recording(overhead=0.01)).splitlines()[0]


@pytest.mark.parametrize(
    ("sending_s", "waiting_s", "share"), [(0.004, 0, "0 to 40%"), (0.0002, 0.004, "40%")]
)
def test_the_device_may_work_while_a_call_is_being_sent(sending_s, waiting_s, share):
    turn = [("dispatch", CALL, sending_s, "idle"), ("waiting", READ, waiting_s, "busy")]
    turn.append(("python", LOAD, 0.01 - sending_s - waiting_s, "idle"))
    assert f"was busy for {share} of it" in str(made_up_recording([turn] * 50).timeline)


def test_a_typical_step_is_not_skewed_by_the_slowest():
    timeline = made_up_recording().timeline
    typical, slowest = timeline.typical_step, timeline.slowest_step

    assert [x.seconds for x in typical.by_line] == pytest.approx([0.005, 0.004, 0.001])
    assert (slowest.number, slowest.by_line[0].location) == (60, SAVE)
    assert slowest.seconds == pytest.approx(0.31)


QUEUE = [("dispatch", CALL, 0.001, "busy")]


def test_a_host_that_runs_ahead_does_not_make_a_step_look_quick(timed_notes):
    """The device takes 10 ms a step, and the loop reads the loss of every tenth."""
    ahead = made_up_recording(([QUEUE] * 9 + [[*QUEUE, ("waiting", READ, 0.09, "busy")]]) * 10)
    assert "a step takes 10.0 ms" in str(ahead.timeline)
    figures = {x.name: x.after for x in ji.diff(made_up_recording([TURN * 2] * 50), ahead).figures}
    assert figures["timeline: a typical step"] == pytest.approx(0.01)


@pytest.mark.parametrize(
    "turns",
    [
        pytest.param(slow_loop(), id="a slow save"),
        pytest.param([TURN] * 50 + [[("waiting", READ, 9.0, "busy")]], id="later work"),
        pytest.param([QUEUE] * 30 + [[("waiting", CALL, 0.01, "busy")]] * 70, id="a full queue"),
    ],
)
def test_a_step_that_has_its_own_wait_gets_no_share_of_others(turns):
    assert "runs ahead" not in str(made_up_recording(turns).timeline)


def test_perfetto_gets_three_tracks_of_slices_that_do_not_overlap(tmp_path):
    made_up_recording(overhead=0.001).timeline.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {x["tid"]: x["args"]["name"] for x in events if x["ph"] == "M"}
    tracks = {
        name: [x for x in events if x["tid"] == n and x["ph"] == "X"] for n, name in names.items()
    }

    totals = {name: sum(x["dur"] for x in slices) for name, slices in tracks.items()}
    assert totals == pytest.approx({"host": 1.6e6, "device": 0.4e6, "steps": 1.389e6}, abs=5)
    assert all(a["ts"] + a["dur"] <= b["ts"] for x in tracks.values() for a, b in pairwise(x))
    assert "python train.py:6" in {x["name"] for x in tracks["host"]}


def test_a_diff_shows_the_time_that_moved_and_stays_false(timed_notes):
    before, after = made_up_recording(), made_up_recording([TURN[:2]] * 100)
    diff = ji.diff(before, after)

    figures = {x.name: (x.before, x.after) for x in diff.figures}
    assert figures["timeline: waiting"] == pytest.approx((0.4, 0))
    assert figures["timeline: a typical step"] == pytest.approx((0.01, 0.006))
    assert figures["timeline: waiting in `print(float(loss))`"] == pytest.approx((0.4, 0))
    assert not diff


def test_a_damaged_timeline_is_refused(tmp_path):
    recording = made_up_recording(slow_loop())
    recording.timeline._host.ends.reverse()
    with pytest.raises(ValueError, match="each of its stretches, in order"):
        recording.save(tmp_path / "run.jir")
