"""Shows a folder to a jailed process: bind_folder.py FOLDER PID PATH_IN_JAIL.

No path reaches both, and the jail has no `mount`. So a detached mount is carried in by its descriptor.
"""

import ctypes
import os
import sys

OPEN_TREE, MOVE_MOUNT = 428, 429
OPEN_TREE_CLONE, MOVE_MOUNT_F_EMPTY_PATH = 0x1, 0x4
AT_FDCWD = -100
CLONE_NEWNS = 0x20000


def checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def bind(folder: bytes, pid: int, target: bytes) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    tree = checked(libc.syscall(OPEN_TREE, AT_FDCWD, folder, OPEN_TREE_CLONE))
    checked(libc.setns(os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY), CLONE_NEWNS))
    os.mkdir(target)
    checked(libc.syscall(MOVE_MOUNT, tree, b"", AT_FDCWD, target, MOVE_MOUNT_F_EMPTY_PATH))


if __name__ == "__main__":
    bind(os.fsencode(sys.argv[1]), int(sys.argv[2]), os.fsencode(sys.argv[3]))
