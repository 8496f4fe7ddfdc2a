import ast
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import jaxinspect as ji
from jaxinspect.hooks import events

PACKAGE = Path(ji.__file__).parent


@events.event
def counted(number: int, /) -> None:
    """For these tests."""


class Counter:
    def __init__(self):
        self.seen = []

    @events.handles(counted)
    def on_counted(self, number):
        self.seen.append(1 // number)


class Doubler(Counter):
    def on_counted(self, number):
        self.seen.append(2 * number)


@pytest.fixture
def listener():
    with ExitStack() as undo:
        events.add_listener(listener := events.Listener(), undo)
        yield listener


def test_an_error_in_a_handler_is_kept_and_stops_nobody(listener):
    first, second = Counter(), Doubler()
    listener.subscribe(first)
    listener.subscribe(second)
    counted.emit(0)
    counted.emit(1)

    assert (first.seen, second.seen) == ([1], [0, 2])
    assert "in on_counted" in listener.first_error and "ZeroDivisionError" in listener.first_error


def test_unrecorded_code_emits_nothing(listener):
    listener.subscribe(counter := Counter())
    events.call_unrecorded(counted.emit, 1)
    assert counter.seen == []


def test_every_event_is_handled_by_methods_of_its_name():
    trees = (ast.parse(x.read_text(encoding="utf-8")) for x in PACKAGE.rglob("*.py"))
    functions = [x for tree in trees for x in ast.walk(tree) if isinstance(x, ast.FunctionDef)]
    marks = [(x.name, [*map(ast.unparse, x.decorator_list)]) for x in functions]
    declared = {name for name, found in marks if "event" in found}
    handled = {(name, x) for name, found in marks for x in found if x.startswith("handles(")}

    assert handled == {(f"on_{name}", f"handles({name})") for name in declared}
    assert not {name for name, found in marks if not found} & {name for name, _ in handled}


def test_mypy_sees_a_misspelt_event_and_a_wrong_detail(tmp_path):
    pytest.importorskip("mypy")
    # The module alone, so that mypy need not read JAX.
    source = Path(events.__file__).read_text(encoding="utf-8")
    source = source.replace("import Feature, UnsupportedJaxError", "import *  # type: ignore")
    (tmp_path / "events.py").write_text(source, encoding="utf-8")
    (tmp_path / "use.py").write_text("""\
import events
class Check:
    @events.handles(events.recording_ended)
    def right(self, error: BaseException | None) -> None: ...
    @events.handles(events.recording_endde)
    def misspelt(self, error: BaseException | None) -> None: ...
    @events.handles(events.recording_ended)
    def wrong(self, error: str) -> None: ...
events.recording_ended.emit("text")
events.recording_ended.emit(None)
""")
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "use.py"]
    lines = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout.split("\n")
    assert {x.split(":")[1] for x in lines if ": error:" in x} == {"5", "7", "9"}
