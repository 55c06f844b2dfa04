"""The `warpsmith` command."""

import argparse
import sys
from collections.abc import Sequence

import warpsmith
from warpsmith import info, report
from warpsmith.bench import command as bench
from warpsmith.failures import INTERRUPTED, ReportedError, explain, silence
from warpsmith.selftest import command as selftest
from warpsmith.train import command as train
from warpsmith.train import export, generate


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="warpsmith", description=warpsmith.__doc__)
    parser.add_argument("--version", action="version", version=f"warpsmith {warpsmith.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    modules = {
        "train": train,
        "generate": generate,
        "export": export,
        "bench": bench,
        "info": info,
        "selftest": selftest,
        "report": report,
    }
    for name, module in modules.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        arguments.run(arguments)
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        silence(sys.stdout)
        return 1
    except ReportedError:
        return 1
    except Exception as error:
        if (message := explain(error)) is None:
            raise
        print(f"warpsmith {arguments.command}: {message}", file=sys.stderr)
        return 1
    return 0
