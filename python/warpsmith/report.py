"""Run the selftest and a short benchmark on this card, and write both to one file to send in."""

import argparse
import contextlib
import io
import sys
import time
from pathlib import Path
from types import ModuleType
from typing import TextIO

from warpsmith.bench import command as bench
from warpsmith.selftest import command as selftest
from warpsmith.usage import UsageError, add_device_argument, at_least, use_device


class _Both(io.StringIO):
    def __init__(self, *files: TextIO) -> None:
        super().__init__()
        self._files = files

    def write(self, text: str) -> int:
        for file in self._files:
            file.write(text)
            file.flush()
        return len(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device_argument(parser)
    parser.add_argument("--cases", type=at_least(1), help="for the selftest")
    parser.add_argument("--out", type=Path, help="a new text file (default: warpsmith-report-DATE-TIME.txt)")


def _passes(command: ModuleType, *flags: object) -> bool:
    """A failure is a finding, so the report has it and goes on."""
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    try:
        command.run(parser.parse_args(list(map(str, flags))))
    except Exception as error:
        print(f"STOPPED by {type(error).__name__}: {error}\n")
        return False
    print()
    return True


def run(arguments: argparse.Namespace) -> None:
    device, cases = use_device(arguments.device), ["--cases", arguments.cases] if arguments.cases else []
    out = arguments.out or Path(time.strftime("warpsmith-report-%Y%m%d-%H%M%S.txt"))
    if out.exists():
        raise UsageError(f"--out is {out}, expected a new file")
    with out.open("x", encoding="utf-8") as file, contextlib.redirect_stdout(_Both(sys.stdout, file)):
        is_right = _passes(selftest, "--device", device, *cases)
        is_timed = _passes(bench, "card", "--device", device)
    print(f"Report: {out}")
    if not (is_right and is_timed):
        raise UsageError("something failed, and the report says what")
