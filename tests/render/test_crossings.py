"""Each line of saved bytes in the mirror belongs to one box."""

import re
from itertools import pairwise
from xml.etree import ElementTree

import jax
import pytest
from workloads import gpt

import jaxinspect as ji
from jaxinspect.render import crossings
from jaxinspect.render.geometry import Layout, Rect


def touches(start, end, rect, margin):
    (left, right), (top, bottom) = (sorted(pair) for pair in zip(start, end, strict=True))
    x, y, width, height = (float(rect.get(name)) for name in ("x", "y", "width", "height"))
    return (
        x - margin <= right
        and left <= x + width + margin
        and y - margin <= bottom
        and top <= y + height + margin
    )


@pytest.fixture(scope="module")
def adjoint():
    return ji.inspect(gpt.loss, jax.eval_shape(lambda: gpt.init(2)), gpt.batch()).adjoint()


@pytest.mark.parametrize("has_graphviz", [True, False])
@pytest.mark.parametrize("inside", [None, "block", "attention", "layer_norm"])
def test_a_line_starts_on_its_own_box_and_touches_no_other(
    adjoint, inside, has_graphviz, monkeypatch
):
    if not has_graphviz:
        monkeypatch.setenv("PATH", "")
    groups = ElementTree.fromstring(adjoint.to_svg(inside=inside)).findall(".//{*}g")
    boxes = [(x.get("data-item"), x.findall("{*}rect")[-1]) for x in groups if x.get("data-item")]
    lines = [x for x in groups if x.get("class") == "edge crossing"]
    assert len(lines) >= 3
    for line in lines:
        numbers = [*map(float, re.findall(r"-?\d+", line.find("{*}path").get("d")))]
        points, owner = [*zip(numbers[::2], numbers[1::2], strict=True)], line.get("data-ends")
        for end in (points[0], points[-1]):
            assert any(touches(end, end, rect, 4) for item, rect in boxes if item == owner)
        met = {item for a, b in pairwise(points) for item, rect in boxes if touches(a, b, rect, 2)}
        assert met <= {owner}
    heights = sorted(float(line.find("{*}text").get("y")) for line in lines)
    assert all(b - a >= 11 for a, b in pairwise(heights))


def test_a_box_that_is_walled_in_carries_its_size_itself():
    layout = Layout(200, 400, (Rect(0, 100, 60, 26), Rect(80, 0, 60, 400)), (), ())
    [markup] = crossings.draw({0: "8 B"}, layout, 464)
    assert "<path" not in markup and 'x="30" y="98">8 B<' in markup
