"""The operating system's limit on the files and sockets that this process may have open."""

import sys

_UNLIMITED = 1 << 20


def open_file_limit() -> int:
    if sys.platform == "win32":  # Windows has no such limit on sockets
        return _UNLIMITED
    import resource

    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return _UNLIMITED if soft == resource.RLIM_INFINITY else soft
