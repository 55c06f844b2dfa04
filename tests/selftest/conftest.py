from plugins.conftest import _no_plugin_is_left  # noqa: F401
