"""Events in the orders that XLA's CPU threads leave them, which a real run meets only by chance."""

from types import SimpleNamespace

from jaxinspect.compiled.events import events_of
from jaxinspect.compiled.hlo import Module

HLO = """HloModule jit_f

%body (p: f32[8]) -> f32[8] {
  %p = f32[8]{0} parameter(0)
  ROOT %neg = f32[8]{0} negate(%p)
}

ENTRY %main (x: f32[8]) -> f32[8] {
  %x = f32[8]{0} parameter(0)
  %tanh = f32[8]{0} tanh(%x)
  %loop = f32[8]{0} while(%tanh), body=%body
  ROOT %sort = f32[8]{0} sort(%loop)
}
"""


def ran(name, start, length):
    stats = {"hlo_module": "jit_f", "_p": hash(name)}
    return SimpleNamespace(name=name, start_ns=start, duration_ns=length, stats=stats)


def ended(name, start):
    return SimpleNamespace(name=f"end: {name}", start_ns=start, stats={"_c": hash(name)})


def new_task(start):
    return SimpleNamespace(name="ThreadpoolListener::StartRegion", start_ns=start)


def durations(*threads):
    lines = [SimpleNamespace(name=str(n), events=x) for n, x in enumerate(threads)]
    data = SimpleNamespace(planes=[SimpleNamespace(lines=lines)])
    return {x.operation: x.duration_ns for x in events_of(data, Module(HLO), "cpu")}


def test_work_on_other_threads_counts_until_its_mark():
    assert durations([ran("tanh", 0, 10)], [new_task(5), ended("tanh", 40)]) == {"tanh": 40}


def test_what_waited_for_an_operation_is_not_charged_to_it():
    worker = [new_task(5), ran("sort", 40, 900), ended("sort", 939), ended("tanh", 950)]
    assert durations([ran("tanh", 0, 10)], worker) == {"tanh": 40, "sort": 900}


def test_an_earlier_task_of_the_same_thread_does_not_end_it():
    worker = [new_task(5), ran("sort", 20, 30), new_task(60), ended("tanh", 90)]
    assert durations([ran("tanh", 0, 10)], worker)["tanh"] == 90


def test_a_loop_lasts_through_its_own_body():
    worker = [new_task(5), ran("neg", 20, 30), ran("sort", 55, 100), ended("loop", 160)]
    assert durations([ran("loop", 0, 10)], worker)["loop"] == 55
