"""A recording that any release saved opens, whole, in every later one."""

import gzip
import hashlib
import json
import pickle
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

import numpy as np
import pytest

import jaxinspect as ji
from jaxinspect.recording import log_in
from jaxinspect.storage import versions
from jaxinspect.storage.columns import TEXT, Maybe, OneOf, Row
from jaxinspect.storage.schema import ATTRIBUTES, TABLES, Table
from jaxinspect.storage.sections import SECTION_TABLES, first_tables

# Users have files like these. If one no longer opens, mend the reader or add a step to
# `storage/versions.py`. Never replace a sample, or its digest.
DIGESTS = {
    1: "f29334677f21b466cadc11f5d78ac2b8ec1435beedf6f92fda91eb6c8d3d853f",
    2: "b73353b8320882b9617d52248f7c1549c8c4194d6cc9d1d99bda261b0172679d",
}
SCHEMA = TABLES | SECTION_TABLES
TABLE_OF = {table.holds: name for name, table in SCHEMA.items()} | {np.ndarray: "arrays"}
COLUMNS = [(name, column) for name, table in SCHEMA.items() for column in table.columns]


def sample_of(version):
    return Path(__file__).parent / "samples" / f"format-{version}.jir"


def parts_of(file):
    header, tables, data = gzip.decompress(file.read_bytes()).split(b"\n", 2)
    return json.loads(header), json.loads(tables), data


def unwrapped(kind):
    return kind.inner if isinstance(kind, Maybe) else kind


def words_of(kind):
    inner = getattr(kind, "inner", kind)
    return set(inner.words) if isinstance(inner, OneOf) else set()


def objects_by_row(tables, log):
    """Follows the file and the loaded objects together, and asserts that every cell is there."""
    found = defaultdict(dict)

    def compare(cell, value):
        if table := TABLE_OF.get(type(value)):
            if cell not in found[table]:
                found[table][cell] = value
                for name, column in tables[table].items():
                    compare(column[cell], getattr(value, name))
            assert found[table][cell] is value
        elif isinstance(cell, dict):
            assert list(cell) == list(map(str, value))
            compare(list(cell.values()), list(value.values()))
        elif isinstance(cell, list):
            for pair in zip(cell, value, strict=True):
                compare(*pair)
        else:
            assert cell == (str(value) if isinstance(cell, str) else value)

    compare(0, log)
    for table in first_tables().values():
        for row, item in enumerate(log.section(SCHEMA[table].holds)):
            compare(row, item)
    return found


def test_each_format_has_its_sample_as_it_was_released():
    samples = {n: sample_of(n).read_bytes() for n in range(1, versions.NEWEST + 1)}
    assert {n: hashlib.sha256(data).hexdigest() for n, data in samples.items()} == DIGESTS


@pytest.mark.parametrize("version", DIGESTS)
def test_every_cell_of_a_sample_is_in_the_loaded_recording(version):
    header, tables, data = parts_of(sample_of(version))
    assert header["version"] == version
    found = objects_by_row(tables, log_in(ji.load(sample_of(version))))
    for name, columns in tables.items():
        assert {len(found[name])} == set(map(len, columns.values())), name
    assert b"".join(array.tobytes() for _, array in sorted(found["arrays"].items())) == data


@pytest.mark.parametrize("version", DIGESTS)
def test_a_sample_reads_as_what_was_recorded(version):
    loaded = ji.load(sample_of(version))
    assert [(x.kind, x.name) for x in loaded.traces[:2]] == [("jit", "step"), ("grad", "loss")]
    assert "return jnp.tanh(x @ w)" in {x.location.text for x in loaded.traces[0].graph.nodes}
    assert any("f16[4,3]" in (entry.miss_reason or "") for entry in loaded.cache_entries)
    assert sum(x.calls for x in loaded.callbacks if x.name == "absolute") == 3
    assert "trace-error" in [finding.kind for finding in loaded.diagnose()]
    assert (loaded.timings[0].difference, loaded.profiles[0].by_node) == (np.inf, {3: 0.001})
    results = [run.outputs["result"].tolist() for run in loaded.arrays if run.name == "layer"]
    assert results == [[[0], [0]]]
    assert "<html" in loaded.to_html() and "jit step" in str(loaded)
    assert all("<svg" in loaded.to_svg(trace) for trace in loaded.traces[:2])


def test_a_pickle_of_an_earlier_release_opens(sample):
    """It is written by hand, since it names a function that must never move."""
    argument = pickle.dumps((sample.read_bytes(),), 3).removesuffix(pickle.STOP)
    pickled = b"cjaxinspect.recording\n_from_bytes\n" + argument + pickle.REDUCE + pickle.STOP
    assert repr(pickle.loads(pickled)) == repr(ji.load(sample))


def test_the_newest_sample_uses_every_column_and_every_word(sample):
    _, tables, _ = parts_of(sample)
    for name, column in [x for x in COLUMNS if x[0] in tables]:
        cells, kind = tables[name][column], SCHEMA[name].columns[column]
        assert any(cells) or (isinstance(unwrapped(kind), Row) and 0 in cells), (name, column)
        cells = [x for cell in cells for x in (cell if isinstance(cell, list) else [cell])]
        assert all(word in cells for word in words_of(kind)), (name, column)


@pytest.mark.parametrize("name", SCHEMA)
def test_every_field_and_word_of_the_model_can_be_saved(name):
    table = SCHEMA[name]
    columns = {ATTRIBUTES.get(column, column): kind for column, kind in table.columns.items()}
    hints = get_type_hints(table.holds)
    if name == "log":
        del hints["sections"]  # Each has its own tables.
    assert set(hints) == set(columns)
    for field, hint in hints.items():
        literals = [x for x in (hint, *get_args(hint)) if get_origin(x) is Literal]
        assert {word for x in literals for word in get_args(x)} == words_of(columns[field])


def test_the_manual_names_every_column():
    rows = (Path(__file__).parents[2] / "docs/format.md").read_text(encoding="utf-8").splitlines()
    for name, column in COLUMNS:
        assert f"`{column}`" in next(row for row in rows if row.startswith(f"| `{name}` |"))


def saved_with(tables, sample, path):
    header, _, data = parts_of(sample)
    path.write_bytes(
        gzip.compress(b"\n".join([*(json.dumps(x).encode() for x in (header, tables)), data]))
    )
    return path


def test_a_section_of_a_later_release_is_skipped_and_the_summary_says_so(sample, path):
    tables = parts_of(sample)[1] | {"weather.days": {"trace": [0]}, "weather.hours": []}
    loaded = ji.load(saved_with(tables, sample, path))
    assert "1 section that only a newer jaxinspect can read" in repr(loaded)
    assert len(loaded.history("step")) == 3


def test_a_file_may_lack_a_section_but_not_part_of_one(sample, path):
    tables = parts_of(sample)[1]
    del tables["history.layers"]
    with pytest.raises(ValueError, match=r"its tables lack 'history\.layers'"):
        ji.load(saved_with(tables, sample, path))
    del tables["history.curves"]
    loaded = ji.load(saved_with(tables, sample, path))
    assert str(loaded) == str(ji.load(sample))
    with pytest.raises(ValueError, match="no calls of 'step'"):
        loaded.history("step")


def test_a_new_section_is_saved_in_the_same_format(sample, path, monkeypatch):
    @dataclass
    class Remark:
        trace: ji.Trace
        text: str

    monkeypatch.setitem(
        SECTION_TABLES, "remarks.all", Table(Remark, trace=Row("traces"), text=TEXT)
    )
    recording = ji.load(sample)
    log_in(recording).section(Remark).append(Remark(recording.traces[1], "a secret"))
    recording.save(path)
    loaded = ji.load(path)
    assert parts_of(path)[0]["version"] == parts_of(sample)[0]["version"]
    assert log_in(loaded).section(Remark) == [Remark(loaded.traces[1], "a secret")]
    recording.save(path, source=False)
    assert b"a secret" not in gzip.decompress(path.read_bytes())


def test_a_later_release_brings_a_file_up_through_each_step(sample, path, monkeypatch):
    """Two formats that do not exist yet: one adds a column, and the next changes it."""

    def add_thread(document):
        traces = document.tables["traces"]
        traces["thread"] = ["main"] * len(traces["id"])
        return document

    def shout(document):
        traces = document.tables["traces"]
        traces["thread"] = [name.upper() for name in traces["thread"]]
        return document

    header, tables, data = parts_of(sample)
    monkeypatch.setattr(versions, "STEPS", [*versions.STEPS, add_thread, shout])
    monkeypatch.setattr(versions, "NEWEST", header["version"] + 2)

    def threads_in(version):
        lines = [json.dumps(x).encode() for x in (header | {"version": version}, tables)]
        path.write_bytes(gzip.compress(b"\n".join([*lines, data])))
        return {trace.thread for trace in ji.load(path).traces}

    assert "MAINTHREAD" in threads_in(header["version"] + 1)
    del tables["traces"]["thread"]
    assert threads_in(header["version"]) == {"MAIN"}
    with pytest.raises(ValueError, match="its tables are not those of format"):
        threads_in(header["version"] + 1)
