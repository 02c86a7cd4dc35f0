"""A small /dev/shm, as Docker gives, for the tests and the benchmark."""

import ctypes
import os
from contextlib import suppress


def mount_shared_memory(megabytes: int) -> bool:
    """Give this process and its children a /dev/shm of their own. False if that is not allowed."""
    libc, user, group = ctypes.CDLL(None), os.getuid(), os.getgid()
    new_mounts, new_users, recursive_private = 0x20000, 0x10000000, 0x44000
    if libc.unshare(new_mounts):
        if libc.unshare(new_users | new_mounts):
            return False
        for name, text in (("setgroups", "deny"), ("uid_map", user), ("gid_map", group)):
            with suppress(OSError), open(f"/proc/self/{name}", "w") as file:
                file.write(text if isinstance(text, str) else f"{text} {text} 1")
    if libc.mount(None, b"/", None, ctypes.c_ulong(recursive_private), None):
        return False  # The new mount could otherwise show outside.
    size = f"size={megabytes}m".encode()
    return not libc.mount(b"tmpfs", b"/dev/shm", b"tmpfs", ctypes.c_ulong(0), size)
