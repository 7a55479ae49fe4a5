"""A folder whose disk can be filled."""

import errno
import os
import resource
import shutil
import subprocess
from contextlib import contextmanager

from tests.support.postgres import unprivileged_folder

_ROOM = 256 * 2**20


class SmallDisk:
    """A tmpfs, where this user may mount one."""

    def __init__(self, *, mount=True, size=_ROOM):
        self._size = size
        self._may_mount = mount and shutil.which("mount") is not None

    def __enter__(self):
        self.folder = unprivileged_folder("qrt-disk-")
        owner = self.folder.stat()
        options = f"size={self._size},mode=700,uid={owner.st_uid},gid={owner.st_gid}"
        command = ["mount", "-t", "tmpfs", "-o", options, "tmpfs", self.folder]
        self.mounted = (
            self._may_mount and not subprocess.run(command, capture_output=True).returncode
        )
        return self

    def __exit__(self, *_):
        if self.mounted:
            subprocess.run(["umount", self.folder], check=True)
        shutil.rmtree(self.folder)

    def full(self, writers):
        """Without a mount, it is full only to the processes with those ids."""
        return self._filled() if self.mounted else _limited(writers)

    @contextmanager
    def _filled(self):
        ballast = self.folder / "ballast"
        try:
            with ballast.open("wb", buffering=0) as file:
                while True:
                    file.write(bytes(2**20))
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
        try:
            yield
        finally:
            os.unlink(ballast)
            # Filling uses up a database's free pages, so its files grow each time.
            size = shutil.disk_usage(self.folder).used + _ROOM
            subprocess.run(["mount", "-o", f"remount,size={size}", self.folder], check=True)


@contextmanager
def _limited(processes):
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    for process in processes:
        resource.prlimit(process, resource.RLIMIT_FSIZE, (64 * 1024, hard))
    try:
        yield
    finally:
        for process in processes:
            resource.prlimit(process, resource.RLIMIT_FSIZE, (soft, hard))
