"""The files of several ranks, made up here, open as one."""

import os

import pytest
from timelines import LOAD, LOOP, READ

import jaxinspect as ji
from jaxinspect.model.processes import SharedCall, ranks_text


def causes(path):
    return {x.cause: x for x in ji.load(path / "run.jir").findings if x.kind == "ranks"}


def test_what_ranks_share_is_there_once_and_the_rest_is_kept(write, tmp_path):
    write(0), write(1)
    recording = ji.load(tmp_path / "run.jir")
    assert [x.name for x in recording.traces] == ["<lambda>", "of_rank_0", "of_rank_1"]
    [finding] = recording.findings
    assert (finding.ranks, finding.count, finding.trace) == ((0, 1), 1, recording.traces[0])
    for source in (True, False):
        recording.save(tmp_path / "whole.jir", source=source)
        again = ji.load(tmp_path / "whole.jir")
        assert (len(again.traces), again.findings[0].ranks, len(again.processes)) == (3, (0, 1), 2)
    assert "of_rank_1" in str(recording) and recording.to_html()


@pytest.mark.parametrize("earlier", [0, 3])
def test_a_rank_that_saved_before_another_began_to_record_is_kept(earlier, write, tmp_path):
    write(0, earlier_recordings=earlier)
    write(1, earlier_recordings=earlier, began=300.0, saved=400.0)
    assert ji.load(tmp_path / "run.jir").findings[0].ranks == (0, 1)


def test_ranks_that_recorded_at_once_go_together_whatever_came_before(write, tmp_path):
    write(0, earlier_recordings=2), write(1, began=150.0)
    assert ji.load(tmp_path / "run.jir").findings[0].ranks == (0, 1)


@pytest.mark.parametrize("later", [{"launched": 290.0}, {"earlier_recordings": 1}], ids=str)
def test_the_files_of_an_earlier_job_or_recording_are_left_out(later, write, tmp_path):
    write(1), write(0, began=300.0, saved=400.0, **later)
    assert causes(tmp_path)["no-file"].ranks == (1,)
    assert "rank 0 of 2" in repr(ji.load(tmp_path / "run.jir"))


def test_the_others_open_without_the_file_of_rank_0(write, tmp_path):
    write(1, size=3), write(2, size=3)
    assert causes(tmp_path)["no-file"].ranks == (0,)


def test_the_one_rank_that_is_left_says_so_unless_it_is_opened_by_its_own_name(write, tmp_path):
    write(1)
    assert causes(tmp_path)["no-file"].ranks == (0,)
    assert [x.kind for x in ji.load(tmp_path / "run.rank1.jir").findings] == ["nonfinite"]


@pytest.mark.parametrize("kept", [0, 0.5])
@pytest.mark.parametrize(("rank", "name"), [(0, "run.jir"), (2, "run.rank2.jir")])
def test_a_half_written_file_costs_only_its_own_rank(rank, name, kept, write, tmp_path):
    for each in range(3):
        write(each, size=3)
    os.truncate(tmp_path / name, int(kept * (tmp_path / name).stat().st_size))
    nan, note = ji.load(tmp_path / "run.jir").findings
    assert set(nan.ranks) == {0, 1, 2} - {rank} and note.ranks == (rank,)
    assert f" {name} is " in note.message and str(tmp_path) not in note.message


def test_with_no_file_that_can_be_read_the_error_is_that_of_the_first(write, tmp_path):
    write(0), write(1)
    for path in tmp_path.glob("*.jir"):
        os.truncate(path, 40)
    with pytest.raises(ValueError, match=r"run\.jir is "):
        ji.load(tmp_path / "run.jir")


def test_what_a_larger_job_left_behind_does_not_matter(write, tmp_path):
    write(2, size=4), write(3, size=4)
    os.truncate(tmp_path / "run.rank3.jir", 40)
    write(0, began=150.0), write(1, began=150.0)
    assert causes(tmp_path) == {} and len(ji.load(tmp_path / "run.jir").processes) == 2


@pytest.mark.parametrize(
    ("fields", "reason"),
    [({"size": 4}, "a job of another size"), ({"saved": 80.0}, "clocks of their hosts")],
)
def test_a_file_that_is_left_out_is_named_with_the_reason(fields, reason, write, tmp_path):
    write(0), write(1, began=50.0, **fields)
    message = causes(tmp_path)["no-file"].message
    assert "run.rank1.jir" in message and reason in message


@pytest.mark.parametrize(
    ("ours", "theirs", "is_one_job"),
    [
        ("node3:1234", "node3:1235", False),
        ("node3:1234", "node4:1234", False),
        ("10.0.0.3:1234", "10.0.0.4:1234", False),
        (":1234", "node3:1234", True),
        ("node3:1234", "node3.cluster:1234", True),
        ("10.0.0.3:1234", "node3:1234", True),
    ],
)
def test_jobs_that_overlap_differ_in_their_coordinators(ours, theirs, is_one_job, write, tmp_path):
    write(0, coordinator=ours), write(1, coordinator=theirs)
    assert len(ji.load(tmp_path / "run.jir").processes) == 1 + is_one_job
    assert is_one_job or "another coordinator" in causes(tmp_path)["no-file"].message


@pytest.mark.parametrize(("saved", "severity"), [(95.0, "error"), (80.0, "note")])
def test_rank_0_that_died_before_joining_does_not_hide_the_others(saved, severity, write, tmp_path):
    write(0, size=1, calls=0, launched=70.0, saved=saved, inside="OSError", error="No data.")
    write(1, "running", calls=0)
    finding = causes(tmp_path)["unjoined"]
    assert "It raised OSError at job.py:7: No data." in finding.message
    assert finding.severity == severity and ("earlier attempt" in finding.message) == (saved < 90)
    assert "rank 1 of 2" in repr(ji.load(tmp_path / "run.jir"))


def test_a_lone_run_that_failed_after_a_job_opens_alone(write, tmp_path):
    write(1), write(0, size=1, calls=0, launched=290.0, saved=300.0, inside="OSError")
    assert causes(tmp_path) == {} and ji.load(tmp_path / "run.jir").processes[0].size == 1


def test_an_older_lone_recording_says_that_a_job_has_written_since(write, tmp_path):
    with ji.record() as recording:
        pass
    recording.save(tmp_path / "run.jir")
    write(1)
    assert causes(tmp_path) == {}
    os.utime(tmp_path / "run.jir", (50, 50))
    assert "run.rank1.jir was saved later" in causes(tmp_path)["later-job"].message


def test_a_lone_process_that_wrote_there_later_opens_alone(write, tmp_path):
    write(0), write(1)
    with ji.record() as recording:
        pass
    recording.save(tmp_path / "run.jir")
    assert ji.load(tmp_path / "run.jir").traces == []


def test_ranks_that_were_saved_at_different_steps_do_not_disagree(write, tmp_path):
    write(0, "running", calls=900, saved=201.5), write(1, "running", calls=700)
    assert causes(tmp_path) == {}


def test_a_rank_that_ended_early_is_behind(write, tmp_path):
    write(0, "running", calls=11, saved=230.0, idle_s=25.0), write(1)
    assert (
        "made 11 calls of `step`, and rank 1 made 10" in causes(tmp_path)["unreached-call"].message
    )


def test_a_rank_that_stands_still_may_yet_come(write, tmp_path):
    write(0, "running", calls=11, idle_s=8.0), write(1, "running", idle_s=8.0)
    assert causes(tmp_path)["unreached-call"].title.startswith("Rank 1 had not yet reached")


def test_ranks_that_wait_for_each_other_are_not_called_slow(write, tmp_path):
    calls = [SharedCall("step", LOOP, (), (0, 1), 10), SharedCall("barrier", LOAD, (), (0, 1), 1)]
    hanging = {"location": LOAD, "shared_calls": calls}
    write(0, "running", idle_s=9.0, turns=[[("eager", LOAD, 1.0, "idle")]] * 10, **hanging)
    write(1, "running", idle_s=9.0, turns=[[("waiting", READ, 1.0, "busy")]] * 10, calls=11)
    found = [x for x in ji.load(tmp_path / "run.jir").findings if x.kind == "ranks"]
    assert [x.title for x in found] == [
        "Rank 0 never reached a call of `step`",
        "Rank 1 never reached a call of `barrier`",
    ]
    assert all("waits in turn" in x.message and "only slow" not in x.message for x in found)


def test_a_rank_that_only_waits_for_its_result_is_not_blamed(write, tmp_path):
    write(0, "running", size=3, calls=12, idle_s=25.0)
    write(1, "running", size=3, calls=40, idle_s=25.0), write(2, size=3)
    assert causes(tmp_path)["unreached-call"].ranks == (2,)


def test_a_rank_that_raised_is_told_from_one_that_skipped_the_call(write, tmp_path):
    write(0, "running", calls=11, saved=230.0, idle_s=25.0), write(1, inside="KeyError")
    finding = causes(tmp_path)["unreached-call"]
    assert finding.message.endswith("Rank 1 raised KeyError at job.py:7.")
    assert "process_index" not in finding.remedy


@pytest.mark.parametrize(("idle_s", "is_named"), [(0.0, False), (80.0, True)])
def test_an_old_save_means_nothing_while_the_job_goes_on(idle_s, is_named, write, tmp_path):
    write(0, "running", calls=900, saved=300.0, idle_s=idle_s), write(1, "running", calls=700)
    assert ("silent" in causes(tmp_path)) == is_named


def test_a_rank_that_was_killed_is_named_and_not_called_behind(write, tmp_path):
    write(0, calls=900, saved=205.0), write(1, "running", calls=700)
    assert {cause: x.ranks for cause, x in causes(tmp_path).items()} == {"silent": (1,)}


@pytest.mark.parametrize("early", [0, 1])
def test_a_straggler_is_found_whichever_rank_waited_for_the_other_to_start(early, write, tmp_path):
    for rank, work in enumerate([("waiting", READ, 1.0, "busy"), ("python", LOAD, 1.0, "idle")]):
        joining = [[("python", LOOP, 60.0, "idle")]] if rank == early else []
        write(rank, began=100.0 if joining else 160.0, turns=joining + [[work]] * 10)
    finding = causes(tmp_path)["straggler"]
    assert (finding.ranks, finding.location) == ((1,), LOAD)


def test_ranks_are_listed_briefly():
    assert [ranks_text(x) for x in ([3], [1, 0], [0, 2, 3, 4])] == [
        "rank 3",
        "ranks 0, 1",
        "ranks 0, 2-4",
    ]
