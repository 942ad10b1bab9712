"""A throwaway PostgreSQL server on loopback, from Debian's package."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

PASSWORD = "c0rrect-h0rse"


@contextmanager
def running():
    """Gives its `port`, its `url` without the password, its `log`, and a function that runs `sql` there."""
    binaries = sorted(Path("/usr/lib/postgresql").glob("*/bin"))
    if not binaries:
        pytest.skip("needs Debian's postgresql")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"postgresql://uplift@127.0.0.1:{port}/postgres"
    user = "postgres" if os.geteuid() == 0 else None  # The server refuses to run as root.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "password").write_text(PASSWORD)
        if user:
            shutil.chown(folder, user)

        def tool(name, *words):
            command, env = [binaries[-1] / name, *words], os.environ | {"PGPASSWORD": PASSWORD}
            return subprocess.check_output(command, cwd=folder, env=env, user=user, text=True).strip()

        def sql(query):
            return tool("psql", "-qAt", url, "-c", query)

        login = ["-U", "uplift", "--pwfile=password", "--auth=scram-sha-256"]
        tool("initdb", "-D", "data", *login, "--encoding=UTF8", "--no-sync")
        settings = f"-p {port} -h 127.0.0.1 -k {folder} -c log_statement=all -c fsync=off"
        tool("pg_ctl", "-D", "data", "-l", "log", "-o", settings, "-w", "start")
        try:
            yield SimpleNamespace(port=port, url=url, log=Path(folder, "log"), sql=sql)
        finally:
            tool("pg_ctl", "-D", "data", "-m", "immediate", "stop")
