"""Real servers on a Stage. Each function returns the process once it serves on 127.0.0.1."""

import getpass
import os
import subprocess
from pathlib import Path
from typing import Any

from stage import Process, Stage, wait_until

ROOT = os.geteuid() == 0


def redis(stage: Stage, port: int, *options: object) -> Process:
    return stage.start("redis-server", "--port", port, "--bind", "127.0.0.1", "--save", "",
                       "--dbfilename", f"{port}.rdb", *options, port=port)


def memcached(stage: Stage, port: int) -> Process:
    return stage.start("memcached", "-l", "127.0.0.1", "-p", port, "-t", 2, "-u", "nobody",
                       port=port)


def nginx(stage: Stage, port: int, workers: int = 2,
          directives: str = "sendfile on; tcp_nopush on;") -> Process:
    """Serves the stage's folder."""
    temporary = " ".join(f"{use}_temp_path nginx-temp;"
                         for use in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    config = stage.write("nginx.conf", f"""
        daemon off; pid nginx.pid; worker_processes {workers};
        events {{}}
        http {{
            access_log off; keepalive_requests 1000000000; {temporary} {directives}
            server {{ listen 127.0.0.1:{port}; root {stage.folder}; }}
        }}""")
    return stage.start("nginx", "-p", stage.folder, "-e", "stderr", "-c", config, port=port)


def haproxy(stage: Stage, port: int, backend_port: int, splice: bool) -> Process:
    config = stage.write("haproxy.cfg", f"""
        global
            maxconn 100
            nbthread 2
        listen proxy
            mode tcp
            timeout connect 60s
            timeout client 60s
            timeout server 60s
            {"option splice-request" if splice else ""}
            {"option splice-response" if splice else ""}
            bind 127.0.0.1:{port}
            server backend 127.0.0.1:{backend_port}\n""")
    return stage.start("haproxy", "-db", "-f", config, port=port)


def postgres_program(name: str) -> Path:
    return max(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))


def postgres(stage: Stage, port: int) -> Process:
    """Its database and its user are both named postgres."""
    user: dict[str, Any] = dict(user="nobody", group="nogroup", extra_groups=[]) if ROOT else {}
    stage.run(postgres_program("initdb"), "--no-sync", "--no-locale", "-A", "trust", "-U",
              "postgres", "database", plain=True, **user)
    server = stage.start(postgres_program("postgres"), "-D", "database", "-h", "127.0.0.1", "-p",
                         port, "-k", "", "-F", "-c", "dynamic_shared_memory_type=sysv", **user)
    ready = [str(postgres_program("pg_isready")), "-q", "-h", "127.0.0.1", "-p", str(port), "-U",
             "postgres"]
    wait_until(lambda: subprocess.run(ready).returncode == 0, "postgres")
    return server


def sshd(stage: Stage, port: int) -> Process:
    """Lets this user in: `ssh -F ssh_config server`."""
    for key in ("host_key", "user_key"):
        stage.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key, plain=True)
    if ROOT:
        stage.run("sh", "-c", "mount -t tmpfs -o mode=755 none /run && mkdir /run/sshd", plain=True)
    stage.write("ssh_config", f"""
        HostName 127.0.0.1
        Port {port}
        User {getpass.getuser()}
        IdentityFile {stage.folder}/user_key
        IdentityAgent none
        UserKnownHostsFile {stage.folder}/known_hosts
        StrictHostKeyChecking accept-new
        BatchMode yes\n""")
    config = stage.write("sshd_config", f"""
        ListenAddress 127.0.0.1:{port}
        HostKey {stage.folder}/host_key
        AuthorizedKeysFile {stage.folder}/user_key.pub
        PidFile none
        StrictModes no
        PermitUserRC no
        SetEnv HOME={stage.folder}
        Subsystem sftp internal-sftp\n""")
    return stage.start("/usr/sbin/sshd", "-D", "-e", "-f", config, port=port)
