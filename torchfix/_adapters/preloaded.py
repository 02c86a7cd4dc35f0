"""The workers' fork server imports this after the program's modules, and before its first fork.

Runs in that server.

Each worker would otherwise import our modules for itself, which takes half as long again as all the
rest of its start. We preload nothing else: importing torch or the program has side effects.
"""

import gc
import multiprocessing.popen_forkserver  # noqa: F401 - Unpickling our descriptors imports this.
import sys

from .._channel import requests
from .._worker import handlers, main  # noqa: F401
from .torch import errors, sources  # noqa: F401

if "torch.multiprocessing.reductions" in sys.modules:
    from .torch import transfer  # noqa: F401

# Our imports have brought the collector's next pass nearer, and each worker would then make it.
# With torch loaded, a full one takes as long as the start of four workers. So the server makes it.
if gc.isenabled():
    gc.collect()

requests.refuse()  # If the server has imported torch, `inspect` would take it for a training job.
handlers.prepare_fork_server()
