"""What differs between POSIX and Windows. Both modules define each name that is used as `system.X`.

`posix` says what each one does, and `windows` how it comes close.
"""

import sys

if sys.platform == "win32":
    from .windows import *  # noqa: F403
else:
    from .posix import *  # noqa: F403
