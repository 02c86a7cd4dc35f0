"""What differs between POSIX and Windows. Both modules define each of these names.

`posix` says what each one does, and `windows` how it comes close.
"""

import sys

if sys.platform == "win32":
    from . import windows as _platform
else:
    from . import posix as _platform

PROC = _platform.PROC
SHARED_MEMORY = _platform.SHARED_MEMORY
SCRATCH = _platform.SCRATCH
MEMORY_PERSISTS = _platform.MEMORY_PERSISTS
GROUP = _platform.GROUP
TERM = _platform.TERM
NUDGE = _platform.NUDGE
obstacle = _platform.obstacle

# Signals.
libc = _platform.libc
sigaction = _platform.sigaction
has_default_action = _platform.has_default_action
restart_calls = _platform.restart_calls
cannot_resume = _platform.cannot_resume
send_to_thread = _platform.send_to_thread
sigmask = _platform.sigmask
describe = _platform.describe

# Descriptors.
socket_pair = _platform.socket_pair
pipe = _platform.pipe
reopen_and_remove = _platform.reopen_and_remove
duplicate = _platform.duplicate
poller = _platform.poller

# Processes.
kill_with_parent = _platform.kill_with_parent
release_pickle_pipe = _platform.release_pickle_pipe
wait_for = _platform.wait_for
become = _platform.become
