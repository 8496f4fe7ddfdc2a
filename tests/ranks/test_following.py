"""`show --follow` on made-up files of several ranks, and a made-up clock."""

import os
import time
from functools import partial
from types import SimpleNamespace

import pytest

from jaxinspect.cli.main import main
from jaxinspect.storage.claims import Claim


@pytest.fixture
def follow(tmp_path, monkeypatch, capsys):
    """Each time that the follower sleeps, a second passes and the next event happens."""

    def follow(*events):
        clock, to_come = [0], [*events]

        def sleep(_):
            clock[0] += 1
            assert clock[0] < 1000, "It never ends."
            if to_come:
                to_come.pop(0)()

        made_up = SimpleNamespace(sleep=sleep, monotonic=lambda: clock[0], time=lambda: began)
        began = time.time()
        monkeypatch.setattr("jaxinspect.cli.follow.time", made_up)
        monkeypatch.chdir(tmp_path)
        status = main(["show", "--follow", "run.jir"])
        assert not to_come, "It ended before the job."
        return status, *capsys.readouterr()

    return follow


def test_it_waits_for_a_rank_that_saves_after_the_others_have_ended(follow, write):
    status, out, err = follow(lambda: write(0, began=195.0), lambda: None, lambda: write(1))
    assert status == 0 and "on ranks 0, 1" in out and "lacks" not in out
    assert "waiting for the file of rank 1" in err


def test_ranks_that_are_a_save_apart_are_not_called_lost(follow, write):
    _, out, _ = follow(
        lambda: write(0, "running", saved=101.0),
        lambda: write(1, "running", saved=102.0),
        lambda: write(0, "diagnosing", saved=103.0),
        lambda: write(1, saved=104.0),
        lambda: write(0, saved=105.0),
    )
    assert "lacks" not in out and "last seen" not in out


@pytest.mark.parametrize("has_saved", [False, True])
def test_it_ends_and_names_a_rank_that_died_without_a_last_save(has_saved, follow, write):
    if has_saved:
        write(1, "running", saved=190.0, has_heartbeat=True)
    status, out, _ = follow(lambda: write(0))
    said = "Rank 1 was last seen running" if has_saved else "The recording lacks rank 1"
    assert status == 0 and out.count(said) == 1


@pytest.mark.parametrize("state", ["running", "diagnosing"])
def test_it_outwaits_a_rank_that_saves_seldom_while_its_heart_beats(state, follow, write, tmp_path):
    write(0, saved=400.0), write(1, state, has_heartbeat=True)
    beats = [
        partial(os.utime, tmp_path / "run.rank1.jir", (n, time.time() + n)) for n in range(200)
    ]
    _, out, err = follow(*beats, lambda: write(1))
    assert out.count("jaxinspect: after") == 2 and "last seen" not in out and not err


def test_it_outwaits_a_rank_that_saves_seldom_from_its_own_code(follow, write):
    write(0), write(1, "running")
    _, _, err = follow(*[lambda: None] * 200, lambda: write(1))
    assert err.count("The job saves seldom, or it was killed") == 1


def test_it_ends_if_the_last_rank_is_killed_in_its_diagnosis(follow, write):
    status, out, _ = follow(lambda: (write(0), write(1, "diagnosing", has_heartbeat=True)))
    assert status == 0 and "2 ranks" in out


@pytest.mark.parametrize("state", ["ended", "running"])
@pytest.mark.parametrize("is_launched_first", [False, True])
def test_it_passes_over_the_job_before_a_rerun(state, is_launched_first, follow, write, tmp_path):
    write(0, state, has_heartbeat=True), write(1, state, has_heartbeat=True)
    launch, later = Claim(str(tmp_path / "run.jir")).announce, {"launched": 290.0, "began": 300.0}
    if is_launched_first:
        launch()
    _, out, err = follow(
        lambda: is_launched_first or launch(),
        *[lambda: None] * 100,
        lambda: (write(0, saved=400.0, **later), write(1, saved=400.0, **later)),
    )
    assert out.count("jaxinspect: after") == 1 and "from before the latest run" in err


def test_it_waits_for_rank_0_to_replace_the_file_of_a_lone_process(follow, write, tmp_path):
    write(0, size=1), write(1, "running", launched=290.0, began=300.0, saved=301.0)
    os.utime(tmp_path / "run.jir", (200, 200))
    _, out, _ = follow(lambda: None, lambda: (write(0), write(1)))
    assert "2 ranks" in out and out.count("jaxinspect: after") == 1


def test_it_takes_back_a_hang_that_was_only_a_slow_line(follow, write):
    write(0, "running", calls=11, idle_s=8.0), write(1, "running", idle_s=8.0)
    _, out, _ = follow(lambda: write(1, calls=20, saved=210.0), lambda: write(0, calls=20))
    said = "Rank 1 had not yet reached a call of `step`"
    assert out.index(f"error: {said}") < out.index(f"No longer so: {said}.")


def test_a_job_that_stands_still_does_not_repeat_its_timeline(follow, write):
    saves = [partial(write, 0, "running", size=1, idle_s=x, saved=200 + x) for x in (6, 8, 10)]
    _, out, _ = follow(*saves, lambda: write(0, "killed", size=1))
    assert (out.count("has made no call"), out.count("The device was busy")) == (3, 2)


def test_a_finding_is_said_again_only_for_more_ranks(follow, write, tmp_path):
    write(0, "running"), write(1, "running")
    _, out, _ = follow((tmp_path / "run.rank1.jir").unlink, lambda: (write(0), write(1)))
    assert out.count("error: NaN") == 1


def test_ranks_that_stand_at_one_place_share_a_line(follow, write):
    for rank in range(3):
        write(rank, "running", size=4, idle_s=8.0 + rank, has_heartbeat=True)
    write(3, size=4, inside="KeyError")
    _, out, _ = follow()
    assert "Each of ranks 0-2 has made no call for 8.0 s, and stands at job.py:7." in out
    assert "Rank 3 raised KeyError at job.py:7." in out


def test_a_job_that_is_started_again_has_its_findings_said_again(follow, write):
    write(0, "running", size=1)
    _, out, _ = follow(
        lambda: write(0, "running", size=1, saved=210.0),
        lambda: write(0, "killed", size=1, began=300.0, saved=400.0),
    )
    assert out.count("error: NaN") == 2


def test_it_outlasts_a_copy_that_is_half_done(follow, write, tmp_path):
    def begin_copy():
        write(0, "running", size=1)
        os.truncate(tmp_path / "run.jir", 100)

    status, out, _ = follow(
        begin_copy,
        lambda: write(0, "running", size=1),
        begin_copy,
        lambda: write(0, "killed", size=1),
    )
    assert status == 0 and "ended by a signal" in out


def test_a_file_that_stays_unreadable_is_refused(follow, tmp_path):
    (tmp_path / "run.jir").write_text("no recording")
    status, _, err = follow()
    assert status == 2 and "run.jir is " in err


def test_it_says_so_if_the_files_are_of_a_job_that_was_already_over(follow, write):
    write(0), write(1)
    assert "already over" in follow()[2]
