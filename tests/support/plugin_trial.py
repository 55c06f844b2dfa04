"""`pytest --plugin FILE` runs the tests that take the `device` or `gpu` fixture on a plug-in.

It takes the place of `cpu` or `cuda`. A test in which it ran no call counts as skipped, and the run fails unless
each of its functions ran some call.
"""

import collections
import warnings

import pytest

import warpsmith as ws


def _calls():
    return collections.Counter(
        {f"{plugin.op}: {entry}": n for plugin in ws.plugins.registered() for entry, n in plugin.calls.items()}
    )


class PluginTrial:
    def __init__(self, source):
        try:
            self.plugins = ws.plugins.load(source)
        except (ImportError, OSError) as error:
            raise pytest.UsageError(f"--plugin {source}: {error}") from None
        names = sorted({plugin.name for plugin in self.plugins})
        if len(names) != 1:
            raise pytest.UsageError(f"--plugin {source} registers the backends {names}, expected one")
        self.name = names[0]
        self.totals = _calls()

    @staticmethod
    def filter_warnings():
        """Declines are listed with the run's warnings, and a failure to build fails the test."""
        warnings.filterwarnings("ignore", ".*does not implement this op", ws.FallbackWarning)
        warnings.filterwarnings("error", ".*(failed to load or compile|has no global function)", ws.FallbackWarning)

    def _concerns(self, item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        backend, op = parameters.get("device", parameters.get("gpu")), getattr(parameters.get("case"), "op", None)
        # That test knows only the built-in backends. Here the count of calls shows the same.
        return item.originalname != "test_the_pinned_backend_runs" and any(
            plugin.device == backend and op in (None, plugin.op) for plugin in self.plugins
        )

    def pytest_collection_modifyitems(self, config, items):
        config.hook.pytest_deselected(items=[item for item in items if not self._concerns(item)])
        items[:] = filter(self._concerns, items)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item):
        before = _calls()
        try:
            yield
        finally:
            ran = _calls() - before
            item.user_properties.append(("plugin_calls", dict(ran)))  # Reports carry these out of xdist's workers.
        if not ran:
            pytest.skip(f"'{self.name}' ran no call")

    def pytest_runtest_logreport(self, report):
        if report.when == "call":
            self.totals.update(dict(report.user_properties).get("plugin_calls", {}))

    def pytest_sessionfinish(self, session):
        if session.exitstatus == pytest.ExitCode.OK and not all(self.totals.values()):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.section(f"plug-in '{self.name}'")
        for function, count in self.totals.items():
            verdict = f"ran {count} calls" if count else "FAILED: it ran no call, so nothing was tested"
            terminalreporter.line(f"{function} {verdict}", red=not count)
