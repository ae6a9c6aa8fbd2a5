"""A kernel language with proved schedules, compiled through LLVM."""

from kscript.script.functions import *  # noqa: F403
