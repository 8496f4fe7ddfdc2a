"""`jaxinspect COMMAND`."""

import os
import sys
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Sequence

from .._version import __version__
from . import diff, doctor, run, show
from .launch import end_as_interrupted
from .terminal import CANNOT, RefusalError, complain

_COMMANDS = {"run": run, "show": show, "diff": diff, "doctor": doctor}
_EPILOG = """\
examples:
  jaxinspect run -o run.jir train.py --steps 100
  jaxinspect show run.jir --html run.html
  jaxinspect diff before.jir after.jir
  jaxinspect doctor

exit status:
  0  all is well
  1  --fail-on met a finding, --exit-code met a difference, or doctor met a fault
  2  the command was wrong, or a file could not be read or written
  `run` ends as its script does, if that is not with 0.

NO_COLOR=1 turns colour off, and FORCE_COLOR=1 turns it on."""


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    # The script's own arguments must not reach the parser, which would read some as its own.
    end = 1 + run.count_own(words[1:]) if words[:1] == ["run"] else len(words)
    parser = make_parser()
    options = parser.parse_args(words[:end])
    options.target = words[end:]
    if options.command is None:
        parser.print_help(sys.stderr)
        return CANNOT
    try:
        status: int = _COMMANDS[options.command].main(options)
    except RefusalError as error:
        complain(str(error))
        return CANNOT
    except KeyboardInterrupt:
        end_as_interrupted()
    except BrokenPipeError:  # The reader has seen enough. Python would flush once more at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    return status


def make_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="jaxinspect",
        description="Record what JAX does in a script, and read the recording anywhere.",
        epilog=_EPILOG,
        formatter_class=RawDescriptionHelpFormatter,
        allow_abbrev=False,  # A later option would make an abbreviation ambiguous.
    )
    parser.add_argument("--version", action="version", version=f"jaxinspect {__version__}")
    commands = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")
    for name, command in _COMMANDS.items():
        command.add_arguments(
            commands.add_parser(
                name,
                help=command.SUMMARY,
                description=f"{command.SUMMARY[0].upper()}{command.SUMMARY[1:]}.",
                epilog=f"examples:\n{command.EXAMPLES}",
                formatter_class=RawDescriptionHelpFormatter,
                allow_abbrev=False,
            )
        )
    return parser
