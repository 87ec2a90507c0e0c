"""A real PostgreSQL on loopback."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from ops.programs import program
from support.server import free_port

PASSWORD = "hunter-two-7431"
# PostgreSQL does not run as root.
USER = "nobody" if os.geteuid() == 0 else None


class Postgres:
    def __init__(self, folder):
        self._folder, self._port = folder, free_port()
        self.url = f"postgresql://chats:{PASSWORD}@127.0.0.1:{self._port}/postgres"
        (folder / "password").write_text(PASSWORD)
        self._run("initdb", "--username=chats", "--pwfile=password", "--auth=scram-sha-256", "--no-sync")

    def start(self):
        options = f"-p {self._port} -c listen_addresses=127.0.0.1 -c unix_socket_directories=''"
        self._run("pg_ctl", "start", "--wait", "--log=log", "--options", options)

    def crash(self, check=True):
        self._run("pg_ctl", "stop", "--wait", "--mode=immediate", check=check)

    def _run(self, name, *arguments, check=True):
        command = [Path(program(name)).resolve(), "--pgdata=data", *arguments]
        subprocess.run(command, cwd=self._folder, user=USER, check=check, stdout=subprocess.DEVNULL)


@contextmanager
def running_postgres():
    with tempfile.TemporaryDirectory(prefix="postgres-") as folder:
        if USER:
            shutil.chown(folder, USER)
        postgres = Postgres(Path(folder))
        postgres.start()
        try:
            yield postgres
        finally:
            postgres.crash(check=False)
