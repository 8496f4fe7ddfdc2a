"""The 48-layer gradient in jaxinspect, in jaxviz, and as JAX prints it."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path

import jax
from harness import Figure, gpt, ratio, seconds

import jaxinspect as ji

_PATIENCE_S = 120


def _seconds_to_picture(html: str, drawn: str) -> float:
    """From opening the file in Chromium until something matches `drawn`, or patience ends."""
    from browsing import chromium
    from playwright.sync_api import TimeoutError, sync_playwright

    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        path = Path(folder, "page.html")
        path.write_text(html, encoding="utf-8")
        page = chromium(playwright).new_page()
        page.set_default_timeout(_PATIENCE_S * 1000)

        def show() -> None:
            page.goto(path.as_uri(), wait_until="commit")
            page.wait_for_selector(drawn, state="attached")

        try:
            return seconds(show)
        except TimeoutError:
            return float("inf")


def figures() -> Iterator[Figure]:
    if not find_spec("jaxviz"):
        print("The comparison was skipped: `pip install jaxviz` for it.", file=sys.stderr)
        return
    import jaxviz

    args = gpt.init(48), gpt.batch()

    def printout() -> str:
        return str(jax.make_jaxpr(jax.grad(gpt.loss))(*args))

    pages: dict[str, tuple[Callable[[], str], str]] = {
        "jaxinspect": (lambda: ji.inspect(jax.grad(gpt.loss), *args).to_html(), "svg .item"),
        "jaxviz": (
            lambda: jaxviz.trace_model(jax.grad(gpt.loss), *args, return_html=True),
            'svg [class*="node_"]',
        ),
    }
    text = printout()
    yield Figure("JAX's printout, size", len(text.encode()) / 1e6, unit=" MB")
    yield Figure("JAX's printout, lines", text.count("\n") + 1, unit="")
    for name, (make, drawn) in pages.items():
        html = make()
        yield Figure(f"{name}, making the page ÷ the printout", ratio(make, printout, 5))
        yield Figure(f"{name}, size", len(html.encode()) / 1e6, unit=" MB")
        yield Figure(f"{name}, first picture", _seconds_to_picture(html, drawn), unit=" s")
