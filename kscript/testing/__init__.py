"""Property tests for kernels and schedules."""

from kscript.driver.threads import forced_threads
from kscript.testing.checking import arguments, check
from kscript.testing.layouts import laid_out

__all__ = ["arguments", "check", "forced_threads", "laid_out"]
