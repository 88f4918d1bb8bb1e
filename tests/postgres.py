"""A real PostgreSQL on loopback, with a password, which can be stopped and started again."""

import contextlib
import itertools
import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psycopg


class Postgres:
    def __init__(self, folder, fsync):
        self._options = [] if fsync else ["-F"]  # Only a crash of the whole machine would tell the difference.
        self.folder, self.password, self._names = folder, secrets.token_hex(8), itertools.count()
        found = shutil.which("initdb", path=os.environ.get("POSTGRES_BIN"))
        assert found, "There is no initdb in POSTGRES_BIN or on the PATH. scripts/test.sh postgres installs one."
        self._programs, self._launch = Path(found).resolve().parent, {"cwd": folder}
        (folder / "password").write_text(self.password)
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            self._launch |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (folder, folder / "password"):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        options = [
            "-D",
            "data",
            "-U",
            "tester",
            "--pwfile=password",
            "--auth=scram-sha-256",
            "--no-sync",
            "--no-locale",
            "-E",
            "UTF8",
        ]
        subprocess.run([self._programs / "initdb", *options], check=True, stdout=subprocess.DEVNULL, **self._launch)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    def url(self, database="postgres"):
        return f"postgresql://tester:{self.password}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        """Its URL."""
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {(name := f'test{next(self._names)}')}")
        return self.url(name)

    def start(self):
        command = [self._programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        with (self.folder / "log").open("a") as log:
            self._process = subprocess.Popen([*command, *self._options], stdout=log, stderr=log, **self._launch)
        deadline = time.monotonic() + 120
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(psycopg.OperationalError), psycopg.connect(self.url(), connect_timeout=5):
                return
            time.sleep(0.05)
        raise RuntimeError(f"PostgreSQL did not start:\n{(self.folder / 'log').read_text()[-2000:]}")

    def stop(self, crash=False):
        """After a crash, the next start recovers from the write-ahead log."""
        self._process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
        self._process.wait(120)

    def restart(self, crash=False):
        self.stop(crash)
        self.start()


@contextlib.contextmanager
def running_postgres(fsync=False):
    with tempfile.TemporaryDirectory(prefix="postgres") as folder:
        server = Postgres(Path(folder), fsync)
        try:
            server.start()
            yield server
        finally:
            server.stop(crash=True)
