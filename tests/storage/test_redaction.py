import gzip
import json
import runpy
import sys
from contextlib import suppress

import pytest
from helpers import data_in

import jaxinspect as ji
from jaxinspect.model import Finding, Location, Log

SCRIPT = """\
import jax, jax.numpy as jnp
def fetch(x):
    return open(__file__ + ".weights").read()  # SECRET
@jax.jit
def step(x):
    y = jnp.sqrt(x - 41) * 2  # SECRET
    return jax.pure_callback(fetch, y, y)
@jax.jit
def clip(x):
    positive = x.sum() > 0  # SECRET
    return x if positive else -x
try:
    step(jnp.ones(2)).block_until_ready()  # SECRET
except Exception:
    clip(jnp.ones(2))
"""


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    script = tmp_path_factory.mktemp("home") / "my private folder" / "train.py"
    script.parent.mkdir()
    script.write_text(SCRIPT)
    with suppress(Exception), ji.record() as recording:
        runpy.run_path(str(script))
    recording.diagnose()
    return recording


def test_no_source_and_no_path_is_left_in_a_file_or_a_page(recording, path):
    def texts(source):
        recording.save(path, source=source)
        page = recording.to_html(source=source)
        twin = page[page.index("<pre>") : page.index("</pre>")]
        return gzip.decompress(path.read_bytes()).decode(), json.dumps(data_in(page)) + twin

    assert all("SECRET" in text and "private folder" in text for text in texts(True))
    for text in texts(False):
        for private in ("SECRET", "private", "folder", "x - 41", "site-packages", sys.prefix):
            assert private not in text
        assert "train.py" in text and "FileNotFoundError" in text
    assert [str(x.location) for x in ji.load(path).findings] == [
        str(x.location) for x in recording.findings
    ]
    assert recording.traces[0].location.text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("at /home/a b/proj/sub/model.py:3 (f)", "at model.py:3 (f)"),
        ("No such file: '/mnt/big data/set 1/x.npy'", "No such file: 'x.npy'"),
        ("in C:\\Users\\a\\x.py and ~/data/y.npz", "in x.py and y.npz"),
        (
            '  File "/lib/x.py", line 3, in f\n    g(1)\n    ^^^^\nE: e',
            '  File "x.py", line 3, in f\nE: e',
        ),
        ("`scale * mask` is made by `hidden`", "`…` is made by `hidden`"),
        ("it ran\nhidden = scale * mask + 1\nfirst", "it ran\n…\nfirst"),
        ("1/2 of params['mlp/~/linear/w'], see https://docs.jax.dev/en/latest/", None),
        ("Use `jnp.where(a, b, c)` on mlp/dense/kernel, and/or x / y / z", None),
    ],
)
def test_paths_and_code_go_and_other_words_stay(text, expected, path):
    at = Location("/home/a b/proj/train.py", 1, "f", None, ["hidden = scale * mask + 1\n"])
    ji.Recording(Log(findings=[Finding("leak", "error", at, "", text, "")])).save(
        path, source=False
    )
    assert ji.load(path).findings[0].message == (expected or text)
