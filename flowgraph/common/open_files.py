"""The operating system's limit on the files and sockets that this process may have open."""

import errno
import os
import sys

_UNLIMITED = 1 << 20


def open_file_limit() -> int:
    if sys.platform == "win32":  # Windows has no such limit on sockets
        return _UNLIMITED
    import resource

    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return _UNLIMITED if soft == resource.RLIM_INFINITY else soft


def count_open_files() -> int:
    try:
        return len(os.listdir("/dev/fd"))
    except OSError as error:  # either no file is free for the listing itself, or the system keeps no such list
        return open_file_limit() if is_out_of_files(error) else 0


def is_out_of_files(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)
