"""Moves a case's process into a Linux network namespace that has only a loopback interface.

Mooncake and NIXL listen on every interface, whatever address they are given. In the namespace
nothing else can reach them, they can reach nothing else, and their usual ports are free.
"""

import ctypes
import fcntl
import os
import socket
import struct
from pathlib import Path

from ...errors import InputError

_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 0x1


def enter() -> None:
    """Enter a new network namespace, which threads and processes that start later inherit.

    Without root's privileges, this needs a new user namespace too. Linux allows that only while the
    process has a single thread.
    """
    unshare = ctypes.CDLL(None, use_errno=True).unshare
    if unshare(_CLONE_NEWNET):
        user, group = os.geteuid(), os.getegid()
        if unshare(_CLONE_NEWUSER | _CLONE_NEWNET):
            raise _refused(ctypes.get_errno())
        identity = {
            "setgroups": "deny",
            "uid_map": f"{user} {user} 1",
            "gid_map": f"{group} {group} 1",
        }
    else:
        identity = {}
    try:
        for name, text in identity.items():
            Path("/proc/self", name).write_text(text)
        with socket.socket() as control:
            fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    except OSError as error:
        raise _refused(error.errno or 0) from error


def _refused(number: int) -> InputError:
    return InputError(
        "This connector listens on every network interface, so ehs-repro runs it in a private "
        f"network namespace, but none could be created ({os.strerror(number)}). Run it where "
        "`unshare --user --map-root-user --net true` succeeds, and without --isolation spawn."
    )
