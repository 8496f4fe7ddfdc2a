"""Small tools that many tests share."""

import base64
import gzip
import json
import re
import sys
from xml.etree import ElementTree

import jax
import jax.experimental
import numpy as np

from jaxinspect.render.grouping import group
from jaxinspect.render.picture import find
from jaxinspect.render.scene import label_of

enable_x64 = (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64

HOSTILE_NAMES = ["<script>alert(1)</script>", 'a"b}', "x\\N&amp;]]>", "<b>bold</b>", "\x1b[2Jé层"]


def line_number(offset=0):
    """The number of the calling line, plus `offset`."""
    return sys._getframe(1).f_lineno + offset


def ops(graph):
    return [node.op for node in graph.nodes]


def tree(recording):
    return [f"{'  ' * trace.depth}{trace.kind} {trace.name}" for trace in recording.traces]


def entries(recording, cache):
    return [entry for entry in recording.cache_entries if entry.cache == cache]


def labels(graph, inside=None):
    return [label_of(box) for box in find(group(graph), inside).children]


def words_in(svg):
    return [text.text for text in ElementTree.fromstring(svg).iterfind(".//{*}text")]


def data_in(page):
    packed = re.search(r'data-report="([^"]*)"', page)[1]
    return json.loads(gzip.decompress(base64.b64decode(packed)))


def named(name, function):
    function.__code__ = function.__code__.replace(co_name=name, co_qualname=name)
    function.__name__ = function.__qualname__ = name
    return function


def assert_identical(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for left, right in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        left, right = np.asarray(left), np.asarray(right)
        assert (left.dtype, left.shape, left.tobytes()) == (
            right.dtype,
            right.shape,
            right.tobytes(),
        )


def assert_close(a, b, tolerance=1e-5):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for left, right in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        assert np.shape(left) == np.shape(right)
        np.testing.assert_allclose(left, right, rtol=tolerance, atol=tolerance)
