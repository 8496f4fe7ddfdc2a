"""When `jaxinspect run` saves, on a made-up clock."""

from jaxinspect.cli.watch import SaveSchedule


def saves(idle_s_at, cost_s, seconds):
    schedule, times = SaveSchedule(), []
    for now in range(seconds):
        if schedule.is_due(now, idle_s_at(now)):
            schedule.add_save(now, cost_s)
            times.append(now)
    return times


def test_saving_takes_a_fiftieth_of_the_time_at_most():
    assert saves(lambda _: 0, 0.01, 7) == [0, 2, 4, 6]
    assert saves(lambda _: 0, 2, 250) == [0, 100, 200]


def test_the_hang_of_a_large_program_is_saved_at_once_and_stays_fresh():
    assert saves(lambda now: max(now - 10, 0), 2, 100) == [0, 15, 45, 75]


def test_long_steps_are_not_each_saved_as_a_hang():
    assert saves(lambda now: now % 8, 2, 250) == [0, 5, 105, 205]
