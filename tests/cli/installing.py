#!/usr/bin/python3
"""The installed tree and the package, as an ordinary user meets them, and the manual's recipes."""

import os
import re
import shlex

from bed import BUILD, TOP, Case, as_user, main, wait_until

USER = as_user(1234) if os.geteuid() == 0 else []
FAST = r"received [1-9]\d* bytes in \d+ messages fast"


class Installed(Case):
    def setUp(self):
        super().setUp()
        self.program.unlink()
        (self.folder / "libshunt.so").unlink()

    def install(self, prefix):
        self.call(TOP / "packaging/install.sh", BUILD, prefix, env={"DESTDIR": str(self.folder)})
        self.use(self.folder / prefix[1:])

    def use(self, prefix):
        self.prefix = prefix
        self.program = prefix / "bin/shunt"

    def check_the_main_job(self):
        """The checkout and the build are hidden under empty mounts."""
        hide = [
            "unshare", "--mount", "sh", "-ec",
            'mount -t tmpfs none "$0"; mount -t tmpfs none "$1"; shift; exec "$@"', BUILD, TOP,
            *USER,
        ]
        self.assertIn("The local path works", self.shunt("doctor", before=hide).stdout)
        self.call(
            "cc", "-Wall", "-Werror", "-I", self.prefix / "include", "-o", "echo",
            self.prefix / "share/doc/shunt/examples/echo.c",
        )
        self.assertIn("Shunt is not here", self.call("./echo").stdout)
        self.assertRegex(self.shunt("run", "./echo", before=hide).stdout, r"promoted: [1-9]\d* of")

    def test_any_prefix_works(self):
        self.install("/opt/my tools")
        self.check_the_main_job()
        self.assertRegex(self.shunt("--version").stdout, r"shunt \d+\.\d+\.\d+\n")
        self.assertIn(
            f"## {self.shunt('--version').stdout.split()[1]}", (TOP / "CHANGELOG.md").read_text()
        )
        for page, words in (
            ("man1/shunt.1", "--promote-after=MESSAGES"),
            ("man3/shunt.3", "shunt_promote"),
        ):
            done = self.call(
                "groff", "-man", "-ww", "-Tascii", "-P-cbu", self.prefix / "share/man" / page
            )
            self.assertEqual(done.stderr, "")
            self.assertIn(words, done.stdout)

    def test_a_tilde_in_the_prefix_is_the_home_folder(self):
        self.call(TOP / "packaging/install.sh", BUILD, "~/.local", env={"HOME": str(self.folder)})
        self.use(self.folder / ".local")
        self.check_the_main_job()

    def test_a_manifest_that_cannot_be_written_is_no_obstacle(self):
        manifest = BUILD / "install_manifest.txt"
        manifest.unlink(missing_ok=True)
        manifest.symlink_to("missing/folder")
        self.install("/usr")
        self.assertIn("/usr/bin/shunt", manifest.read_text())

    def test_the_page_has_every_call_of_the_header(self):
        header = (TOP / "include/shunt.h").read_text()
        calls = re.findall(r"^static inline .*?(shunt_\w+)\(", header, re.M)
        page = (TOP / "man/shunt.3").read_text()
        self.assertCountEqual(calls, re.findall(r"^\.TP\n\.BR (\w+) ", page, re.M))

    def test_the_package_works_and_needs_only_what_local_needs(self):
        self.call(TOP / "packaging/make-deb.sh", BUILD, ".")
        [package] = self.folder.glob("shunt_*.deb")
        depends = self.call("dpkg-deb", "--field", package, "Depends").stdout
        self.assertRegex(depends, r"libc6 \(>= .*libjansson4")
        self.assertNotRegex(depends, "bpf|verbs|rdma")
        self.call("dpkg-deb", "--extract", package, "root")
        self.use(self.folder / "root/usr")
        self.check_the_main_job()

    def test_completion(self):
        self.install("/usr")
        tmux = ("tmux", "-S", self.folder / "tmux", "-f", "/dev/null")
        self.addCleanup(self.call, *tmux, "kill-server", status=None)
        shells = {
            "bash --norc": ". usr/share/bash-completion/completions/shunt",
            "zsh -f": "fpath+=($PWD/usr/share/zsh/site-functions); "
            "autoload compinit; compinit -uD",
        }
        for shell, start in shells.items():
            name = shell.split()[0]
            self.call(*tmux, "new", "-d", "-s", name, shell, env={"SHELL": "/bin/sh"})
            for typed, wanted in (
                (f"PATH=$PWD/usr/bin:$PATH; {start}; echo $((6*7))\n", "42"),
                ("shunt ru\t--prof\tlat\t-- printen\t", "shunt run --profile latency -- printenv"),
                ("\x15shunt st\t--vi\tnet\t", "shunt stat --view netstat"),
            ):
                self.call(*tmux, "send-keys", "-t", name, "-l", typed)
                wait_until(
                    lambda: wanted in self.call(*tmux, "capture-pane", "-t", name, "-pJ").stdout,
                    f"{name} to show {wanted}",
                )


class Recipes(Case):
    def benchmark(self, *before):
        done = self.shunt(
            "run", "--report", "redis-benchmark", "-t", "get", "-c", 1, "-P", 4, "-n", 40000, "-q",
            before=before,
        )
        self.assertRegex(done.stderr, FAST)

    def test_a_systemd_service(self):
        unit = (
            (TOP / "examples/redis-shunt.service")
            .read_text()
            .replace("/usr/bin/shunt", str(self.program))
        )
        done = self.call("systemd-analyze", "verify", self.stage.write("redis-shunt.service", unit))
        self.assertNotIn("redis-shunt", done.stderr)
        command = shlex.split(re.search("ExecStart=(.*)", unit)[1])
        self.stage.start(*USER, "setpriv", "--no-new-privs", *command, plain=True, port=6379)
        self.benchmark()

    def test_two_containers_that_share_only_a_network_namespace(self):
        container = (
            "unshare", "--pid", "--ipc", "--uts", "--mount-proc", "--kill-child", "sh", "-ec",
            'mount -t tmpfs none /dev/shm; mount -t tmpfs none /run; exec "$@"', "sh",
        )
        server = self.stage.start(
            *container, "env", f"LD_PRELOAD={self.folder}/libshunt.so", "redis-server", "--save",
            "", plain=True, port=6379,
        )
        self.addCleanup(server.kill)
        self.benchmark(*container, *USER)
        self.assertGreater(self.stat("redis-server")[0]["promotions"], 0)

    def test_mpirun(self):
        self.call("mpicc", "-o", "ring", TOP / "tests/programs/peers/ring.c")
        site = {
            "btl_tcp_if_include": "lo", "oob_tcp_if_include": "lo",
            "orte_tmpdir_base": str(self.folder), "rmaps_base_oversubscribe": "1",
        }
        done = self.call(
            "mpirun", "--allow-run-as-root", "-n", 2, "--mca", "pml", "ob1", "--mca", "btl",
            "tcp,self", self.program, "run", "--report", "--", "./ring", 2000,
            env={f"OMPI_MCA_{name}": value for name, value in site.items()},
        )
        self.assertEqual(done.stdout.split()[-1], "right")
        self.assertEqual(len(re.findall(FAST, done.stderr)), 2, done.stderr)


if __name__ == "__main__":
    main()
