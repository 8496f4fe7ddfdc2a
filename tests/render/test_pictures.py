import itertools
import json
import shutil
import subprocess

import jax
import jax.numpy as jnp
import pytest
from helpers import HOSTILE_NAMES, data_in, named, words_in
from workloads import gpt

import jaxinspect as ji
from jaxinspect.model.text import printable
from jaxinspect.render import layout_dot, layout_layered
from jaxinspect.render.geometry import problem_of
from jaxinspect.render.grouping import group
from jaxinspect.render.picture import find
from jaxinspect.render.scene import scene_of

needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
ENGINES = [
    pytest.param(lambda problem: layout_dot.lay_out([problem])[0], marks=needs_dot),
    layout_layered.lay_out,
]


@pytest.fixture(scope="module")
def program():
    return ji.inspect(gpt.loss, jax.eval_shape(lambda: gpt.init(12)), gpt.batch())


def overlap(a, b):
    return min(a.x + a.width, b.x + b.width) > max(a.x, b.x) and min(
        a.y + a.height, b.y + b.height
    ) > max(a.y, b.y)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("inside", [None, "block", "attention"])
def test_boxes_do_not_overlap_and_edges_run_down_to_their_heads(engine, inside, program):
    scene = scene_of(find(group(program.graph), inside))
    layout = engine(problem_of(scene))

    assert not any(overlap(a, b) for a, b in itertools.combinations(layout.items, 2))
    for edge, route in zip(scene.edges, layout.routes, strict=True):
        tail, head = layout.items[edge.tail], layout.items[edge.head]
        assert tail.y + tail.height <= head.y
        assert -3 <= route.tip[0] - head.x <= head.width + 3
        assert -3 <= route.tip[1] - head.y <= head.height + 3
        assert (route.label is not None) == bool(edge.label)
    for item, rect in zip(scene.items, layout.items, strict=True):
        assert item.frame is None or overlap(rect, layout.frames[item.frame])


def test_there_is_a_picture_with_or_without_dot(program, monkeypatch):
    words = words_in(program.to_svg())
    assert {"block ×12", "params['blocks']", "f32[4,32,64]"} <= set(words)
    monkeypatch.setenv("PATH", "")
    assert words_in(program.to_svg()) == words
    assert data_in(program.to_html())["drawings"]


@pytest.mark.parametrize("script", ["exit 1", "echo '{}'", "true"])
def test_a_page_is_whole_even_if_dot_fails(program, monkeypatch, tmp_path, script):
    monkeypatch.setenv("PATH", str(tmp_path))
    without_dot = data_in(program.to_html())
    (tmp_path / "dot").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "dot").chmod(0o700)
    assert data_in(program.to_html()) == without_dot


def test_equal_boxes_share_one_drawing(program):
    graph = data_in(program.to_html())["graphs"]["0"]
    labels = graph["boxes"]["label"]
    drawings = [drawing for box, drawing, *_ in graph["views"] if labels[box] == "attention"]
    assert len(drawings) == 12
    assert len(set(drawings)) <= 2


def test_the_text_twin_has_the_boxes_types_and_lines(program):
    assert "├ block ×12 (" in str(program)
    assert "attention (" in str(program)
    assert "→ f32[4,32,64]  gpt.py:68" in str(program)


def test_an_unknown_box_is_answered_with_the_known_ones(program):
    with pytest.raises(ValueError, match=r"no box named 'blok'.*'model'"):
        program.to_svg(inside="blok")


def test_a_recording_draws_the_trace_that_is_asked_for(x):
    with ji.record() as recording:
        jax.jit(named("first", lambda x: jnp.sin(x) + 1))(x)
        jax.jit(named("second", lambda x: jnp.cos(x)))(x)

    assert "sin" in words_in(recording.to_svg())
    assert "cos" in words_in(recording.to_svg("second"))
    assert "cos" in recording.to_dot(recording.traces[1])
    with pytest.raises(ValueError, match=r"no graph for 'third'. Choose among 'first', 'second'"):
        recording.to_svg("third")


def test_a_function_that_does_nothing_still_draws(x):
    assert words_in(ji.inspect(lambda: None).to_svg()) == []
    assert "0 equations" in ji.inspect(lambda x: x, x).to_html()


def hostile_recording(name):
    inner = named(name, lambda x: jnp.sin(x) * 2)
    with ji.record() as recording:
        jax.jit(named(name, lambda batch: jnp.cos(jnp.exp(inner(batch[name])))))(
            {name: jnp.ones(2)}
        )
    return recording


@pytest.mark.parametrize("name", HOSTILE_NAMES)
def test_names_stay_text_in_svg_html_and_the_terminal(name):
    recording = hostile_recording(name)
    assert printable(name) in words_in(recording.to_svg())
    page = recording.to_html()
    assert page.count("<script") == page.count("</script") == 1
    assert "<b>bold" not in page
    assert data_in(page)["title"] == name
    assert "\x1b" not in str(recording) + str(recording.traces[0].graph) + repr(recording.traces[0])


@needs_dot
@pytest.mark.parametrize("name", HOSTILE_NAMES)
def test_names_stay_text_in_dot(name):
    drawn = subprocess.run(
        ["dot", "-Tjson"],
        input=hostile_recording(name).to_dot().encode(),
        capture_output=True,
        check=True,
    )
    objects = json.loads(drawn.stdout)["objects"]
    assert printable(name) in [step.get("text") for item in objects for step in item["_ldraw_"]]
