"""A process that ends others, and deletes a folder, when the one that started it closes a pipe or dies.

Ray's agents and an engine's workers outlive a parent that was killed, and linger for seconds after a clean end.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time

import psutil


class Janitor:
    def __init__(self, folder: str) -> None:
        command = [sys.executable, "-P", __file__, folder]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, start_new_session=True
        )

    def end(self, pid: int) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(f"{pid}\n".encode())

    def end_group(self, leader: int) -> None:
        """Also the leader's descendants, even once it has died itself."""
        self.end(-leader)

    def close(self) -> None:
        """Returns when all is gone."""
        if self._process.returncode is None:
            self._process.communicate()


def _running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def _in_groups(groups: set[int]) -> list[psutil.Process]:
    members = []
    for process in psutil.process_iter() if groups else ():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getpgid(process.pid) in groups:
                members += [process, *process.children(recursive=True)]
    return members


def main(folder: str) -> None:
    if os.fork():  # Ray ends a worker's children with it, and this one has its work to do after that.
        os._exit(0)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A scheduler sends it to a whole job at once.
    processes, groups = [], set()
    for pid in map(int, sys.stdin):
        if pid < 0:
            groups.add(-pid)
            continue
        with contextlib.suppress(psutil.Error):
            processes.append(psutil.Process(pid))  # It remembers the start time, so a reused id is spared.
    processes += _in_groups(groups)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + 10
    while any(map(_running, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
