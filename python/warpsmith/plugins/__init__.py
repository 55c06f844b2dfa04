"""Your own kernels as backends of any op. docs/backends.md is the manual."""

from warpsmith.plugins.adapter import CompileError, Decline
from warpsmith.plugins.registration import OPT_IN, Compiled, Plugin, load, register, registered, unregister
from warpsmith.plugins.signatures import Entry, entries

__all__ = [
    "OPT_IN",
    "CompileError",
    "Compiled",
    "Decline",
    "Entry",
    "Plugin",
    "entries",
    "load",
    "register",
    "registered",
    "unregister",
]
