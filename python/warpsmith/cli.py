"""The `warpsmith` command."""

import argparse
import os
import sys
from collections.abc import Sequence

import torch

import warpsmith
from warpsmith import info
from warpsmith.bench import command as bench
from warpsmith.selftest import command as selftest
from warpsmith.train import command as train
from warpsmith.usage import UsageError

_EXTRAS = {"transformers": "transformers", "tokenizers": "transformers", "matplotlib": "bench"}
_INTERRUPTED = 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="warpsmith", description=warpsmith.__doc__)
    parser.add_argument("--version", action="version", version=f"warpsmith {warpsmith.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in (("train", train), ("bench", bench), ("info", info), ("selftest", selftest)):
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        arguments.run(arguments)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (UsageError, warpsmith.BackendError, OSError) as error:
        message = str(error)
    except torch.OutOfMemoryError as error:
        message = f"the GPU is out of memory; try a smaller batch or length. {error}"
    except ModuleNotFoundError as error:
        if error.name not in _EXTRAS:
            raise
        message = f"this needs {error.name}: pip install 'warpsmith[{_EXTRAS[error.name]}]'"
    else:
        return 0
    print(f"warpsmith {arguments.command}: {message}", file=sys.stderr)
    return 1
