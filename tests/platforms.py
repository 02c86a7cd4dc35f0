"""By marker, whether this platform is what a test with that marker needs."""

import os
import sys

# gVisor gives this date for its kernel on every machine.
IS_NATIVE = sys.platform != "linux" or "Jan 10 15:06:54 PST 2016" not in os.uname().version
MARKERS = {"posix": os.name == "posix", "linux": sys.platform == "linux", "native": IS_NATIVE}
