"""Property tests for kernels and schedules."""

from kscript.driver.threads import forced_threads
from kscript.testing.checking import arguments, check
from kscript.testing.layouts import laid_out
from kscript.testing.schedules import check_schedules, schedules

__all__ = ["arguments", "check", "check_schedules", "forced_threads", "laid_out", "schedules"]
