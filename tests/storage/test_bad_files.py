import gzip
import json
import os
import pickle
import random
import re
import tracemalloc

import pytest

import jaxinspect as ji
from jaxinspect.storage import limits

HEADER = {"format": "jaxinspect", "version": 1, "array_bytes": 0}
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    2,
    7,
    10**30,
    10**400,
    0.5,
    "",
    "x",
    "\x1b[2J",
    [],
    [0],
    [[0]],
    {},
]


def packed(text, **header):
    return gzip.compress(json.dumps(HEADER | header).encode() + b"\n" + text + b"\n", 6)


def refusal(path, data):
    path.write_bytes(data)
    with pytest.raises(ValueError) as caught:
        ji.load(path)
    message = str(caught.value)
    assert message.startswith(str(path)) and message.isprintable()
    assert caught.value.__context__ is None
    return message


def edited(sample, edit):
    header, text, data = gzip.decompress(sample.read_bytes()).split(b"\n", 2)
    edit(tables := json.loads(text))
    return gzip.compress(b"\n".join([header, json.dumps(tables).encode(), data]), 1)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"print('hello')\n", "is not a jaxinspect recording"),
        (pickle.dumps({}), "is not a jaxinspect recording"),
        (gzip.compress(b'{"traceEvents": []}'), "is not a jaxinspect recording"),
        (packed(b"?", version=99), "is in format 99.*Upgrade jaxinspect"),
        (packed(b"{}", version="1"), "is damaged: its header"),
        (packed(b"{}", version=2), "is damaged: its tables lack"),
        (packed(b"{}", version=1), "is damaged: its tables are not those of format 1"),
        (packed(b"[NaN]"), "not valid JSON"),
        (packed(b"[" * 100_000), "nested more than 16 deep"),
        (packed(b"[" * 100_000 + b"]" * 100_000), "nested more than 16 deep"),
        (packed(b'"' + b'\\"' * 500_000), "not valid JSON"),
        (packed(b"{}", array_bytes=2**40), "arrays take more than 4 GiB"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_the_cause_is_named_in_one_line(path, data, cause):
    assert re.search(cause, refusal(path, data))


def test_an_unpacked_file_is_told_how_to_mend_it(path, sample):
    unpacked = gzip.decompress(sample.read_bytes())
    assert "Compress it again with gzip" in refusal(path, unpacked)
    path.write_bytes(gzip.compress(unpacked))
    assert str(ji.load(path)) == str(ji.load(sample))


def test_a_file_cut_anywhere_is_called_cut_short(path, sample):
    data = sample.read_bytes()
    between_members = data.rindex(b"\x1f\x8b\x08\x00\x00\x00\x00\x00")
    for end in [*range(1, 30), *range(30, len(data), 211), between_members, len(data) - 1]:
        assert "is cut short" in refusal(path, data[:end]), end


def test_a_bomb_is_refused_in_little_memory(path):
    bomb = gzip.compress(json.dumps(HEADER).encode() + b"\n")
    bomb += gzip.compress(b" " * 2**24) * 16
    tracemalloc.start()
    try:
        assert "more than 100 times its size" in refusal(path, bomb)
        assert tracemalloc.get_traced_memory()[1] < 2**27
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("limit", "cause"), [("TEXT_BYTES", "MiB"), ("CONTAINERS", "lists")])
def test_a_file_that_is_too_large_is_refused(path, sample, monkeypatch, limit, cause):
    monkeypatch.setattr(limits, limit, 100)
    assert re.search(f"past a limit.*{cause}", refusal(path, sample.read_bytes()))


@pytest.mark.parametrize(
    ("table", "column", "value", "cause"),
    [
        ("traces", "parent", 0, "traces are nested more than"),
        ("calls", "parent", 0, "calls and scopes are nested more than"),
        ("traces", "name", 3, r"traces\.name should hold text"),
        ("nodes", "call", -1, r"nodes\.call should hold rows of calls"),
        ("nodes", "primal", 10**6, "a node that it does not have"),
        ("nodes", "bodies", [0], "exactly one node or graph"),
        ("sources", "length", 10**12, "lines"),
        ("arrays", "dtype", "object", "unknown dtype 'object'"),
        ("arrays", "shape", [2**40], "does not fit"),
    ],
)
def test_rows_that_make_no_sense_are_refused(path, sample, table, column, value, cause):
    data = edited(sample, lambda tables: tables[table][column].__setitem__(0, value))
    assert re.search(cause, refusal(path, data))


def test_a_flipped_bit_is_refused_or_harmless(path, sample):
    original, pick = sample.read_bytes(), random.Random(0).randrange
    text = str(ji.load(sample))
    for _ in range(150):
        data = bytearray(original)
        data[pick(len(data))] ^= 1 << pick(8)
        path.write_bytes(data)
        try:
            assert str(ji.load(path)) == text
        except ValueError as error:
            assert str(error).startswith(str(path))


def test_a_file_with_any_cell_changed_is_refused_or_can_be_shown(path, sample):
    """JAXINSPECT_FUZZ=20000 runs it for longer."""
    chance, original, shown = random.Random(1), ji.load(sample), 0

    def mutate(tables):
        column = chance.choice(list(chance.choice(list(tables.values())).values()))
        row = chance.randrange(len(column))
        if isinstance(column[row], list) and column[row] and chance.random() < 0.5:
            column = column[row]
            row = chance.randrange(len(column))
        column[row] = chance.choice(chance.choice([ODD_VALUES, column]))

    for _ in range(int(os.environ.get("JAXINSPECT_FUZZ", 200))):
        path.write_bytes(edited(sample, mutate))
        try:
            loaded = ji.load(path)
        except ValueError as error:
            assert str(error).startswith(str(path))
            continue
        assert "\x1b" not in f"{loaded}{loaded!r}{ji.diff(original, loaded)}"
        if (shown := shown + 1) % 20 == 0:
            assert "<html" in loaded.to_html(source=False)
    assert shown > 30
