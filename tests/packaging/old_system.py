"""Runs a program as on an old cluster: on glibc 2.28, and with only what Linux 3.10 has.

Usage: old_system.py PREFIX PROGRAM [ARGUMENT...]

PREFIX is the conda environment that packaging.mk makes. In a mount namespace, its glibc takes the
place of this machine's, so this machine's own programs and libraries cannot be used there.
"""

import ctypes
import errno
import os
import platform
import struct
import sys
from pathlib import Path

CLONE_NEWNS, CLONE_NEWUSER, MS_BIND = 0x20000, 0x10000000, 0x1000
PR_SET_NO_NEW_PRIVS, PR_SET_SECCOMP, SECCOMP_MODE_FILTER = 38, 22, 2
LOAD, IF_EQUAL, IF_ABOVE, IF_ANY_BIT, RETURN = 0x20, 0x15, 0x25, 0x45, 0x06
ALLOW, FAIL_WITH = 0x7FFF0000, 0x50000

# finit_module. So there is no memfd_create, getrandom, statx, pidfd, clone3 or close_range.
LAST_CALL = 313
# A call, one of its arguments, a test for values that came later, and the error for those.
LATER_VALUES = [
    (28, 2, IF_EQUAL, 8, errno.EINVAL),  # madvise: MADV_FREE
    (28, 2, IF_ABOVE, 17, errno.EINVAL),  # madvise: MADV_WIPEONFORK and later
    (72, 1, IF_ABOVE, 1032, errno.EINVAL),  # fcntl: F_ADD_SEALS and later
    *((72, 1, IF_EQUAL, command, errno.EINVAL) for command in (36, 37, 38)),  # fcntl: F_OFD_*
    (101, 0, IF_ABOVE, 0x4209, errno.EIO),  # ptrace: PTRACE_GET_SYSCALL_INFO and others
    (157, 0, IF_EQUAL, 35, errno.EPERM),  # prctl: PR_SET_MM, which only root could use
    (247, 3, IF_ANY_BIT, 0xE0000000, errno.EINVAL),  # waitid: __WALL and the like
]

libc = ctypes.CDLL(None, use_errno=True)


def call(name, *arguments):
    if libc[name](*arguments) != 0:
        sys.exit(f"old_system.py: {name}: {os.strerror(ctypes.get_errno())}")


def replace_glibc(prefix):
    user, group = os.getuid(), os.getgid()
    call("unshare", CLONE_NEWUSER | CLONE_NEWNS)
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
    Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    call("mount", bytes(prefix / "sysroot/lib64"), b"/lib64", None, MS_BIND, None)
    call("mount", b"/dev/null", b"/etc/ld.so.cache", None, MS_BIND, None)
    os.environ["LD_LIBRARY_PATH"] = str(prefix / "lib")  # for libstdc++, which any system has


def hide_later_features(prefix):
    rules = [(LOAD, 0, 0, 0), (IF_ABOVE, 0, 1, LAST_CALL), (RETURN, 0, 0, FAIL_WITH | errno.ENOSYS)]
    for number, argument, test, value, error in LATER_VALUES:
        rules += [(LOAD, 0, 0, 0), (IF_EQUAL, 0, 3, number)]
        rules += [(LOAD, 0, 0, 16 + 8 * argument), (test, 0, 1, value)]
        rules.append((RETURN, 0, 0, FAIL_WITH | error))
    rules.append((RETURN, 0, 0, ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    program = struct.pack("HP", len(rules), ctypes.addressof(code))
    call("prctl", PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    call("prctl", PR_SET_SECCOMP, SECCOMP_MODE_FILTER, program)
    os.environ["LD_PRELOAD"] = str(prefix / "old_proc.so")


if __name__ == "__main__":
    if platform.machine() != "x86_64":
        sys.exit("old_system.py is made for x86-64 only.")
    prefix = Path(sys.argv[1]).resolve()
    replace_glibc(prefix)
    hide_later_features(prefix)
    os.execv(sys.argv[2], sys.argv[2:])
