"""`jaxinspect show`."""

import sys
from argparse import ArgumentParser, Namespace

from . import outputs
from .follow import follow
from .terminal import say

SUMMARY = "print a saved recording, or turn it into a page"
EXAMPLES = """\
  jaxinspect show run.jir
  jaxinspect show --follow run.jir
  jaxinspect show run.jir --html run.html
  jaxinspect show run.jir --no-source -o shareable.jir
  jaxinspect show run.jir --json --fail-on warning"""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a recording")
    parser.add_argument(
        "--follow", action="store_true", help="report each save of a running job, until it ends"
    )
    outputs.add_arguments(parser, "stdout")


def main(options: Namespace) -> int:
    if options.follow:
        wanted = outputs.Outputs(options, options.file)
        return wanted.status(follow(options.file, wanted))
    recording = outputs.loaded(options.file)
    wanted = outputs.Outputs(options, options.file)
    wanted.save(recording)
    wanted.write_page(recording)
    say(wanted.json(recording) or str(wanted.shown(recording)), sys.stdout)
    return wanted.status(recording)
