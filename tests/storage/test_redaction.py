import gzip
import json
import re
import runpy
import sys
from contextlib import suppress
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
from helpers import data_in

import jaxinspect as ji
from jaxinspect.recording import log_in, without_source
from jaxinspect.storage import redaction
from jaxinspect.storage.columns import TEXT, Keyed, Many, Maybe
from jaxinspect.storage.names import Names
from jaxinspect.storage.schema import TABLES
from jaxinspect.storage.tables import document_of, log_of

# Each `canary_…` is at a place of its own, so that a failure names the place.
SCRIPT = """\
import contextlib, dataclasses, functools, threading
import jax, jax.numpy as jnp, numpy as np
import jaxinspect as ji
from jax.ad_checkpoint import checkpoint_name

def fetch(x):
    return np.loadtxt("/mnt/canary_missing/x.csv", comments="canary_line_with_a_path")

@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Batch:
    x: jax.Array
    token: str = dataclasses.field(metadata={"static": True})

cache = ji.ScopedCache("tables")

@functools.partial(jax.jit, static_argnums=1)
def step(x, setting):
    jax.debug.print("canary_format")
    jax.debug.print("a=1 canary_in_format=2 {} {}", x, "canary_printed")
    cache.get("canary_cache_key", lambda: "canary_cached")
    with jax.named_scope("runs on canary_scope"):
        x = checkpoint_name(x, "for /canary_checkpoint")
    return {"/data/canary_result_key": jnp.sqrt(x - 41)}  # canary_comment

@ji.pure_callback
def lookup(x, table) -> float:
    return np.float32(1)

def refuse(x):
    raise ValueError("canary_message\\nsecond line: canary_second_line")

with contextlib.suppress(Exception):
    jax.jit(lambda x: jax.pure_callback(fetch, x, x))(jnp.ones(2)).block_until_ready()
with contextlib.suppress(Exception):
    jax.jit(refuse)(1.0)
for setting in ("canary_static", "/mnt/O'Brien/canary_folder/" + "d" * 200, 1234567891):
    step(jnp.ones(2), setting)
read = jax.jit(lambda batch: jax.tree.leaves(batch)[0] * 2)
for token in ("canary_field", "canary_other_field"):
    read(Batch(jnp.ones(2), token))
read({"/mnt/canary_key/a']['b": 1.0, "canary_words and more": 2.0})
jax.jit(lambda x: lookup(x, "canary_callback_static"))(1.0)
jax.debug.callback(lambda x: None, 7654321)
thread = threading.Thread(target=lambda: jax.jit(lambda x: -x)(1.0), name="canary_thread")
thread.start(), thread.join()
update = jax.jit(lambda x, n: x + n, donate_argnums=0)
state = jnp.ones(3)
update(state, len("canary_long_line") + len("any call that is over eighty characters long") + 10)
state + 1
"""
SECRETS = re.compile(r"canary_\w+|1234567891|7654321")


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    script = tmp_path_factory.mktemp("home") / "my canary_home" / "train.py"
    script.parent.mkdir()
    script.write_text(SCRIPT)
    # JAX's error for a deleted array is of another type where the operation is in its cache.
    with suppress(RuntimeError, ValueError), ji.record() as recording:
        runpy.run_path(str(script))
    recording.diagnose()
    recording.program("step").profile()
    return recording


def test_no_canary_is_left_in_a_file_a_page_or_the_text(recording, path):
    def texts(source):
        recording.save(path, source=source)
        page = recording.to_html(source=source)
        file = gzip.decompress(path.read_bytes()).decode()
        return file, json.dumps(data_in(page)) + page, str(ji.load(path))

    planted = set(SECRETS.findall(SCRIPT)) | {"canary_home"}
    assert set(SECRETS.findall(texts(True)[0])) == planted
    for text in texts(False):
        assert not SECRETS.findall(text)
        assert not any(x in text for x in ("x - 41", "site-packages", sys.prefix))
        assert "train.py" in text


def test_a_copy_still_says_what_went_wrong_and_where(recording):
    copy = without_source(recording)
    assert {"nonfinite", "donation"} <= {x.kind for x in copy.findings}
    assert [(x.kind, x.severity, str(x.location)) for x in copy.findings] == [
        (x.kind, x.severity, str(x.location)) for x in recording.findings
    ]
    assert "in `step`, at `sqrt` of f32[2]" in str(copy.findings)
    assert "the static argument `setting` changed" in {x.miss_reason for x in copy.cache_entries}
    assert "ValueError" in {x.error for x in copy.traces}
    assert "FileNotFoundError" in {x.error for each in copy.callbacks for x in each.samples}
    assert recording.traces[0].location.text


def test_a_copy_keeps_the_graph_of_a_model_with_its_names():
    from workloads import gpt

    with ji.record() as recording:
        jax.jit(jax.grad(gpt.loss)).lower(jax.eval_shape(lambda: gpt.init(1)), gpt.batch())
        jax.jit(lambda x: jax.lax.scan(lambda c, y: (c + y, c), 0.0, x))(jnp.ones(3))
    copy = without_source(recording)
    assert [str(x.graph) for x in copy.traces] == [str(x.graph) for x in recording.traces]
    assert copy.to_dot() == recording.to_dot()
    assert not ji.diff(recording, copy)


def has_text(kind):
    if isinstance(kind, Maybe | Many):
        return has_text(kind.inner)
    return TEXT in (kind.keys, kind.values) if isinstance(kind, Keyed) else kind is TEXT


def with_canary(kind, cell):
    """The cell, with words that are no name at the end of each of its texts."""
    if isinstance(kind, Maybe):
        return cell and with_canary(kind.inner, cell)
    if isinstance(kind, Many):
        return [with_canary(kind.inner, x) for x in cell]
    if isinstance(kind, Keyed):
        return {with_canary(kind.keys, k): with_canary(kind.values, x) for k, x in cell.items()}
    return f"{cell} /canary/ x" if kind is TEXT else cell


def test_no_column_lets_free_text_through(sample):
    document = document_of(log_in(ji.load(sample)))
    for name, table in TABLES.items():
        for column, kind in table.columns.items():
            # The first is checked as the graph is built, and the second on loading.
            if has_text(kind) and (name, column) not in [
                ("nodes", "safe_params"),
                ("arrays", "dtype"),
            ]:
                cells = document.tables[name][column]
                cells[:] = [with_canary(kind, cell) for cell in cells]
    log = log_of(document)
    assert json.dumps(document_of(log).tables).count("canary") > 1000
    assert "canary" not in json.dumps(document_of(redaction.redacted(log)).tables)


def test_every_column_is_declared_and_no_other_is_copied(sample, monkeypatch):
    assert {name: set(x.columns) for name, x in TABLES.items()} == {
        name: set(columns) for name, columns in redaction.KEPT.items()
    }
    monkeypatch.delitem(redaction.KEPT["traces"], "thread")
    with pytest.raises(KeyError, match="thread"):
        redaction.redacted(replace(log_in(ji.load(sample))))


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("model.blocks[4].attention['w_1']", None),
        ("batch['/mnt/a.npy'].x", "batch[<1>].x"),
        ("batch['a].secret['][0]", "batch[<1>][0]"),
        ("ids[123456789]", "ids[<1>]"),
    ],
)
def test_a_path_keeps_only_its_names_and_indices(path, expected):
    assert Names(()).path(path) == (expected or path)


def test_a_file_in_format_1_keeps_only_numeric_parameters(sample):
    copy = without_source(ji.load(sample.with_name("format-1.jir")))
    params = {node.params for node in copy.traces[0].graph.nodes}
    assert "axes=(0, 1)" in params
    assert not any("callback" in text for text in params)
