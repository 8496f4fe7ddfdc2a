import subprocess
import sys

import pytest

import jaxinspect as ji

VALUES = """
def value_fingerprint(value):
    return value

class DeferredValue:
    def __call__(self):
        return None
"""


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Writes a package that can be imported in place of a real library."""
    monkeypatch.syspath_prepend(tmp_path)
    if {"quchip", "catalyst"} & sys.modules.keys():
        pytest.skip("A real library is already imported.")

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    yield write
    for name in [x for x in sys.modules if x.partition(".")[0] in ("quchip", "catalyst")]:
        del sys.modules[name]


def test_a_recording_loads_no_library_and_no_adapter():
    script = (
        "import sys, jaxinspect as ji\n"
        "with ji.record(): pass\n"
        "assert not [x for x in sys.modules if 'catalyst' in x or 'quchip' in x]"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_a_library_imported_while_recording_is_adapted_and_then_let_go(stand_in):
    stand_in(
        {
            "quchip/__init__.py": "from .utils import values",
            "quchip/utils/values.py": VALUES,
            "quchip/late.py": "from .utils.values import value_fingerprint",
        }
    )
    finders = list(sys.meta_path)
    with ji.record() as recording:
        from quchip import late

        assert [late.value_fingerprint(x) for x in (-1, -2, -1)] == [-1, -2, -1]

    assert [(e.cache, e.hits) for e in recording.cache_entries] == [("quchip", 1), ("quchip", 0)]
    assert not hasattr(late.value_fingerprint, "__wrapped__")
    assert sys.meta_path == finders


def test_another_package_called_catalyst_is_left_alone(stand_in):
    stand_in({"catalyst/__init__.py": "answer = 42"})
    with ji.record():
        import catalyst
    with ji.record():
        assert catalyst.answer == 42
