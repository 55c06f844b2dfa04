"""What the selftest prints after the facts about the machine."""

import collections
from collections.abc import Sequence

from warpsmith import plugins
from warpsmith.selftest.checks import CHECKS
from warpsmith.selftest.plan import Target
from warpsmith.selftest.runner import Outcome


def failure_lines(outcome: Outcome, reproduction: str) -> str:
    ran = f", run by {' and '.join(sorted(outcome.ran))}" if outcome.ran else ""
    heading = f"FAILED {outcome.job} on {outcome.target}{ran}: {outcome.failure}"
    return f"{heading}\n  with {outcome.arguments}\n  {reproduction}"


def _cell(target: Target, outcomes: Sequence[Outcome]) -> str:
    if not outcomes:
        return "-"
    failed = sum(outcome.failure is not None for outcome in outcomes)
    verdict = f"{failed} of {len(outcomes)} FAILED" if failed else f"{len(outcomes)} ok"
    runners = collections.Counter("+".join(sorted(outcome.ran)) for outcome in outcomes if outcome.ran)
    others = ", ".join(f"{count} by {name}" for name, count in sorted(runners.items()) if name != target.backend)
    return f"{verdict} ({others})" if others else verdict


def table(outcomes: Sequence[Outcome], targets: Sequence[Target]) -> str:
    """A row for each check and a column for each backend. Brackets say what ran in that backend's place."""
    cells = collections.defaultdict(list)
    for outcome in outcomes:
        cells[outcome.job.check, outcome.target].append(outcome)
    rows = [["check", "op", *map(str, targets)]]
    for name, check in CHECKS.items():
        if any(cells[name, target] for target in targets):
            rows.append([name, check.op, *(_cell(target, cells[name, target]) for target in targets)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def plugin_lines() -> list[str]:
    return [
        f"plug-in {plugin.name} on {plugin.device}: {entry} ran {f'{count} calls' if count else 'no call'}"
        for plugin in plugins.registered()
        for entry, count in plugin.calls.items()
    ]
