"""`jaxinspect diff`."""

import json
import sys
from argparse import ArgumentParser, Namespace

from ..diffing import diff
from ..recording import without_source
from ..storage import files
from .outputs import loaded, page_destination
from .plain import diff_data
from .terminal import FOUND, say

SUMMARY = "compare two saved recordings"
EXAMPLES = """\
  jaxinspect diff before.jir after.jir
  jaxinspect diff before.jir after.jir --html changes.html
  jaxinspect diff main.jir branch.jir --exit-code"""


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("before", metavar="A", help="the earlier recording")
    add("after", metavar="B", help="the later one")
    add("--html", metavar="FILE", help="write the text and the coloured graphs as one page")
    add("--json", action="store_true", help="report as one line of JSON")
    add("--no-source", action="store_true", help="leave out source text and local paths")
    add("--exit-code", action="store_true", help="exit with 1 if more than time differs")


def main(options: Namespace) -> int:
    sides = [loaded(options.before), loaded(options.after)]
    page = page_destination(options.html, options.before, options.after)
    found = diff(*(without_source(x) if options.no_source else x for x in sides))
    if page:
        html = found.to_html()
        with page.writing() as path:
            files.write(path, html.encode())
    say(json.dumps(diff_data(found)) if options.json else str(found), sys.stdout)
    return FOUND if found and options.exit_code else 0
