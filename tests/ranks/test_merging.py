"""The files of several ranks, made up here, open as one."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

import jaxinspect as ji
from jaxinspect.model import Location, Tensor
from jaxinspect.model.processes import Process, SharedCall, ranks_text
from jaxinspect.recording import log_in
from jaxinspect.storage import files
from jaxinspect.storage.ranks import path_for

AT = Location("job.py", 7, "main")


@pytest.fixture
def write(tmp_path):
    def write(rank, state="ended", *, size=2, calls=10, **fields):
        def own(x):
            return x + rank

        own.__name__ = own.__qualname__ = f"of_rank_{rank}"
        with ji.record() as recording:
            for function in (lambda x: jnp.log(x - 2), own):
                jax.jit(function)(jnp.ones(2))
        shared = SharedCall("step", AT, (Tensor((8,), "float32", 32),), (*range(size),), calls)
        process = Process(rank, size, state, 100.0, 200.0, calls, 0.0, AT, "", [shared], 90.0)
        process = replace(process, **fields)
        log = replace(log_in(recording), findings=[*recording.findings], processes=[process])
        files.write(path_for(tmp_path / "run.jir", rank), files.to_bytes(log))

    return write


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


def test_a_rank_that_was_killed_is_named_and_not_called_behind(write, tmp_path):
    write(0, calls=900, saved=205.0), write(1, "running", calls=700)
    assert {cause: x.ranks for cause, x in causes(tmp_path).items()} == {"silent": (1,)}


def test_ranks_are_listed_briefly():
    assert [ranks_text(x) for x in ([3], [1, 0], [0, 2, 3, 4])] == [
        "rank 3",
        "ranks 0, 1",
        "ranks 0, 2-4",
    ]
