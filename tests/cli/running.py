#!/usr/bin/python3
"""shunt run and shunt config: settings, VMA's variables, rule files, and the reports at exit."""

import os
import re
import shutil
import signal

from bed import BUILD, HERE, TOP, Case, as_user, main, needs_root, wait_until

REQUIRED = 69


class Run(Case):
    def test_the_program_keeps_its_pid_status_and_signals(self):
        puppet = self.puppet()
        self.assertEqual(puppet("os.getpid()"), puppet.pid)
        self.shunt("run", "sh", "-c", "exit 7", status=7)
        self.shunt("run", "--", "sh", "-c", "kill $$", status=-signal.SIGTERM)
        self.assertIn("No such file", self.shunt("run", "absent", status=127).stderr)
        self.shunt("run", "./puppet.py", status=126)
        self.assertEqual(self.shunt("run", "echo", "--help", "x").stdout, "--help x\n")

    def test_other_preloads_stay_and_shunt_is_added_once(self):
        done = self.shunt(
            "run", self.program, "run", "printenv", "LD_PRELOAD", env={"LD_PRELOAD": "libm.so.6"}
        )
        self.assertEqual(done.stdout, f"libm.so.6:{self.folder}/libshunt.so\n")
        self.assertEqual(done.stderr, "")

    def test_it_says_what_it_cannot_reach(self):
        done = self.shunt("run", "ldconfig", "--version")
        self.assertIn("ldconfig is statically linked", done.stderr)
        self.assertIn("written in Go", self.shunt("run", "promtool", "--version").stderr)
        self.stage.write("script", "#!/sbin/ldconfig --version\n").chmod(0o755)
        self.assertIn("interpreter", self.shunt("run", "./script").stderr)
        self.shunt("run", "--require-fast", "ldconfig", "--version", status=REQUIRED)

    @needs_root
    def test_it_says_when_a_program_is_setuid(self):
        self.assertIn(
            "mount is setuid", self.shunt("run", "mount", "-V", before=as_user(1234)).stderr
        )

    def test_a_bad_value_stops_run_and_names_the_good_ones(self):
        self.assertEqual(
            self.shunt("run", "--profile", "fast", "true", status=2).stderr,
            'shunt: --profile cannot be "fast": use default, latency or efficient\n',
        )
        for name, value in (
            ("SHUNT_PATHS", "local,"),
            ("SHUNT_SPIN", "-5"),
            ("VMA_RX_POLL", "1e3"),
            ("SHUNT_PROMOTE_AFTER", "18446744073709551617"),
        ):
            done = self.shunt("run", "true", env={name: value}, status=2)
            self.assertIn(f'{name} cannot be "{value}": use ', done.stderr)
        self.assertIn("--spim is not an option", self.shunt("run", "--spim", status=2).stderr)

    def test_the_bare_library_warns_once_and_stays_on_the_kernel(self):
        env = {
            "LD_PRELOAD": str(self.folder / "libshunt.so"), "SHUNT_SPIN": "x", "SHUNT_REPORT": "x",
        }
        puppet = self.puppet(plain=True, env=env)
        self.assertFalse(puppet("a, b = pair(5000); promote(a, b)"))
        status, errors = puppet.end()
        self.assertEqual(status, 0)
        self.assertRegex(errors, r'\Ashunt: SHUNT_SPIN cannot be "x": use [^\n]*\n\Z')

    def test_an_unknown_variable_draws_a_warning(self):
        done = self.shunt("run", "true", env={"SHUNT_PROFIL": "latency"})
        self.assertEqual(done.stderr.count("SHUNT_PROFIL is not a setting"), 1)

    def test_the_report_counts_what_was_sent(self):
        puppet = self.promoted("--report")
        puppet("carry(a, b, 300); a.close()")
        status, report = puppet.end()
        self.assertEqual(status, 0)
        for verb in ("sent", "received"):
            found = re.search(
                rf"\[{puppet.pid}\] {verb} (\d+) bytes in (\d+) messages fast, "
                r"and (\d+) in (\d+) by the kernel", report,
            )
            fast, fast_messages, slow, slow_messages = map(int, found.groups())
            self.assertEqual((fast + slow, fast_messages + slow_messages), (30000, 300))
            self.assertGreater(fast, 0)

    def test_the_report_goes_to_the_log_file_even_after_a_raw_exit(self):
        puppet = self.puppet("--report", "--log-file", "report-%d", "--paths", "kernel")
        puppet("os.chdir('/'); a, b = pair(5000); carry(a, b, 2000); time.sleep(0.05)")
        puppet.tell("os._exit(3)")
        self.assertEqual(puppet.end(), (3, ""))
        report = (self.folder / f"report-{puppet.pid}").read_text()
        self.assertIn("sent 0 bytes in 0 messages fast, and 200000 in 2000 by the kernel", report)
        self.assertIn("no allowed path", report)

    def against_a_plain_peer(self):
        server, client = self.puppet(plain=True), self.puppet("--require-fast")
        server("l = listen(5000); 0")
        server.tell("echo(l.accept()[0])")
        client("a = socket.create_connection(('127.0.0.1', 5000)); 0")
        return client

    def test_require_fast_stops_a_hot_flow_on_the_kernel(self):
        client = self.against_a_plain_peer()
        client.tell("chatter(a, 'never')")
        status, errors = client.end()
        self.assertEqual(status, REQUIRED)
        self.assertRegex(errors, r"127\.0\.0\.1:5000.*run the peer under Shunt")

    def test_require_fast_also_fails_a_short_run(self):
        client = self.against_a_plain_peer()
        client("carry(a, a, 3000); time.sleep(0.2)")
        self.assertEqual(client.end()[0], REQUIRED)

    def test_require_fast_passes_cold_fast_and_ruled_flows(self):
        self.stage.write("rules", "use kernel tcp_server *:5002\nuse kernel tcp_client *:5002")
        puppet = self.promoted("--require-fast", "--rules", "rules")
        puppet(
            "carry(a, b, 3000); c, d = pair(5001); carry(c, d, 5); e, f = pair(5002); "
            "carry(e, f, 3000)"
        )
        self.assertEqual(puppet.end(), (0, ""))

    def test_thread_cpus_binds_shunts_threads_alone(self):
        cpu = max(os.sched_getaffinity(0))
        puppet = self.promoted(env={"VMA_INTERNAL_THREAD_AFFINITY": hex(1 << cpu)})
        self.assertEqual(os.sched_getaffinity(puppet.pid), os.sched_getaffinity(0))
        task = next(
            int(task) for task in os.listdir(f"/proc/{puppet.pid}/task") if int(task) != puppet.pid
        )
        self.assertEqual(os.sched_getaffinity(task), {cpu})


class Config(Case):
    def settings(self, *flags, **env):
        lines = self.shunt("config", *flags, env=env).stdout.splitlines()
        return {
            line.split()[0]: tuple(line.split()[1:]) for line in lines if line.startswith("SHUNT_")
        }

    def test_it_shows_where_each_value_came_from(self):
        shown = self.settings(
            "--spin", "7", SHUNT_SPIN="9", SHUNT_PROFILE=" Latency\r", VMA_TRACELEVEL="details",
            VMA_RX_POLL="-1",
        )
        self.assertEqual(shown["SHUNT_SPIN"], ("7", "--spin"))
        self.assertEqual(shown["SHUNT_PROFILE"], ("Latency", "SHUNT_PROFILE"))
        self.assertEqual(shown["SHUNT_LOG_LEVEL"], ("info", "VMA_TRACELEVEL"))
        self.assertEqual(shown["SHUNT_PROMOTE_AFTER"], ("128", "default"))

    def test_vmas_budgets_keep_their_units(self):
        for env, spin in (
            ({"VMA_RX_POLL": "100000"}, ("10000", "VMA_RX_POLL")),
            ({"VMA_SELECT_POLL": "100000"}, ("100000", "VMA_SELECT_POLL")),
            ({"VMA_RX_POLL": "-1", "VMA_SELECT_POLL": "0"}, ("forever", "VMA_RX_POLL")),
            ({"VMA_SPEC": "latency", "VMA_SELECT_POLL": "0"}, ("0", "VMA_SELECT_POLL")),
        ):
            self.assertEqual(self.settings(**env)["SHUNT_SPIN"], spin)

    def test_a_spec_sets_only_the_spin(self):
        changed = self.settings(VMA_SPEC="latency").items() - self.settings().items()
        self.assertEqual(changed, {("SHUNT_SPIN", ("forever", "VMA_SPEC"))})

    def test_a_needless_variable_is_accepted_and_explained(self):
        done = self.shunt("config", env={"VMA_THREAD_MODE": "0", "VMA_NOVEL": "\x1b[2J"})
        self.assertIn("VMA_THREAD_MODE=0: no effect: threads and fork are always safe", done.stdout)
        self.assertIn("VMA_NOVEL=?[2J: no effect", done.stdout)

    def rules(self, **env):
        return re.findall(r"^\S+:(\d+: .*)", self.shunt("config", env=env).stdout, re.M)

    def test_files_read_the_same_however_they_were_saved(self):
        for variable, name, sample in (
            ("VMA_CONFIG_FILE", "libvma.conf", "3: udp_connect, remote *:53 -> kernel"),
            (
                "LIBSDP_CONFIG_FILE", "libsdp.conf",
                "3: tcp_server, program sshd, local *:22 -> kernel",
            ),
        ):
            clean = self.rules(**{variable: str(HERE / "rules" / name)})
            self.assertEqual(clean[0], sample)
            text = (
                (HERE / "rules" / name)
                .read_text()
                .upper()
                .replace(" ", "\t ")
                .replace("\n", "\r\n")
            )
            self.stage.write("saved", "\ufeff" + text)
            self.assertEqual([rule.lower() for rule in self.rules(**{variable: "saved"})], clean)

    def test_check_names_the_file_line_and_cause(self):
        self.stage.write("bad", "\nuse os tcp_client *:99999\nuse os tcp_client *:9\nus")
        for words in (("config", "--check"), ("run", "true")):
            errors = self.shunt(*words, env={"SHUNT_RULES": "bad"}, status=2).stderr
            self.assertRegex(errors, r'bad:2: expected a port .*"99999"\n.*bad:4: ')
        self.stage.write("wide", "use os tcp_client *:9".encode("utf-16"))
        self.stage.write("full", "#" * 2**20)
        self.stage.write("large", "#" * (2**20 + 1))
        os.mkfifo(self.folder / "pipe")
        self.shunt("config", "--check", "--rules", "full")
        for name, cause in (
            ("wide", "UTF-16"),
            ("large", "larger than 1 MiB"),
            ("pipe", "a pipe"),
            ("absent", "No such file"),
            (".", "directory"),
        ):
            self.assertIn(cause, self.shunt("config", "--check", "--rules", name, status=2).stderr)

    def test_rules_choose_a_live_programs_paths(self):
        self.stage.write(
            "libvma.conf", "application-id python* *\nuse os tcp_server 127.0.0.0/8:5001\n"
        )
        puppet = self.promoted(before=("env", "VMA_CONFIG_FILE=libvma.conf"))
        puppet("c, d = pair(5001); carry(c, d, 500); carry(a, b, 500)")
        self.assertEqual(self.socket(puppet, "b")["path"], "local")
        ruled = self.socket(puppet, "d")
        self.assertEqual((ruled["reason"], ruled["received"]["kernel"]["bytes"]), ("rule", 50000))

    def test_rules_hold_for_datagrams(self):
        self.stage.write("rules", "use os udp_receiver *:5001\n")
        puppet = self.puppet("--rules", "rules")
        puppet(
            "a, b, c, d = udp(0), udp(5000), udp(0), udp(5001); a.connect(('127.0.0.1', 5000)); "
            "c.connect(('127.0.0.1', 5001))"
        )

        def only_the_other_is_fast():
            puppet("carry(c, d, 300); carry(a, b, 300)")
            return (
                self.socket(puppet, "b")["received"]["fast"]["bytes"]
                and self.socket(puppet, "d")["reason"] == "rule"
            )

        wait_until(only_the_other_is_fast, "the rule to show")
        self.assertEqual(self.socket(puppet, "d")["received"]["fast"]["bytes"], 0)

    def test_the_manual_has_every_setting_and_variable(self):
        manual = (TOP / "docs/commands.md").read_text()
        rows = dict(re.findall(r"^\| `--[^|]*\| `(SHUNT_\w+)` \| `?([^`| ]*)", manual, re.M))
        self.assertEqual(
            {name: preset or "-" for name, preset in rows.items()},
            {name: value for name, (value, _) in self.settings().items()},
        )
        page = (BUILD / "shunt.1").read_text()
        self.assertEqual([name for name in rows if name not in page], [])
        for name, setting in re.findall(
            r"^\| `(VMA_\w+)`[^|]*\| `(SHUNT_\w+)`", (TOP / "docs/vma.md").read_text(), re.M
        ):
            value = "0" if name != "VMA_LOG_FILE" else "/dev/null"
            shown = self.shunt("config", env={name: value}).stdout
            self.assertIn(f"{name}={value}: maps to {setting}", shown)


class Sdp(Case):
    def test_qperf_runs_its_sdp_tests_on_a_lane(self):
        self.assertTrue(shutil.which("qperf"))
        self.stage.start("qperf", port=19765)
        done = self.shunt("run", "--report", "qperf", "127.0.0.1", "-t", "1", "sdp_lat", "sdp_bw")
        self.assertRegex(
            done.stdout, r"sdp_lat:\n +latency += +[\d.]+ .*\nsdp_bw:\n +bw += +[\d.]+"
        )
        self.assertRegex(done.stderr, r"sent [1-9]\d* bytes in \d+ messages fast")


if __name__ == "__main__":
    main()
