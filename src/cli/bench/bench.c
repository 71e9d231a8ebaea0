/* shunt bench: the workload program on each carrier in turn, in a network namespace of its own. */
#include <errno.h>
#include <fcntl.h>
#include <jansson.h>
#include <net/if.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/settings.h"
#include "cli/bench/hosts.h"
#include "cli/command.h"
#include "cli/keeper.h"
#include "cli/preload.h"

#define WORKLOAD "shunt-workload"

static const struct carrier {
    const char *name, *title;
    char *axes[6];
    bool under_shunt, one_host;
} carriers[] = {
    {"kernel-blocking", "kernel, blocking", {NULL}, false, false},
    {"kernel-spinning", "kernel, spinning", {"wait=spin"}, false, false},
    {"unix", "Unix sockets", {"protocol=unix"}, false, true},
    {"shunt", "Shunt", {NULL}, true, false},
    {"floor",
     "floor: a bare ring",
     {"protocol=ring", "wait=spin", "send=send", "connections=1", "idle=0", "threads=1"},
     false,
     true},
};

enum {
    LATENCY,
    RATE,
    BULK
};

static const struct work {
    const char *name;
    char *axes[2];
} works[] = {
    [LATENCY] = {"latency", {"test=pingpong"}},
    [RATE] = {"rate", {"test=stream"}},
    [BULK] = {"bulk", {"test=stream", "size=131072"}},
};

static bool as_json;

static void take_flag(int key, const char *value)
{
    (void)key, (void)value;
    as_json = true;
}

static bool write_file(const char *path, char *text)
{
    int fd = open(path, O_WRONLY);
    bool written = fd >= 0 && write(fd, text, strlen(text)) > 0;

    free(text);
    return written && close(fd) == 0;
}

static bool enter_user_namespace(void)
{
    unsigned user = geteuid(), group = getegid();

    return unshare(CLONE_NEWUSER | CLONE_NEWNET) == 0 &&
           write_file("/proc/self/setgroups", format("deny")) &&
           write_file("/proc/self/uid_map", format("%u %u 1", user, user)) &&
           write_file("/proc/self/gid_map", format("%u %u 1", group, group));
}

static void enter_private_network(void)
{
    int fd = -1;

    if ((unshare(CLONE_NEWNET) != 0 && !enter_user_namespace()) ||
        (fd = socket(AF_INET, SOCK_DGRAM, 0)) < 0 ||
        ioctl(fd, SIOCSIFFLAGS, &(struct ifreq){.ifr_name = "lo", .ifr_flags = IFF_UP}) != 0)
        fail(EXIT_FAILURE,
             "cannot make a network namespace (%s): that needs root or user namespaces",
             strerror(errno));
    close(fd);
}

static char **append(char **to, char *const *words, size_t most)
{
    for (size_t i = 0; i < most && words[i]; i++)
        *to++ = words[i];
    return to;
}

static bool has_axis(char *const *words, const char *axis)
{
    while (*words && !text_is(text_of(*words), axis))
        words++;
    return *words;
}

[[noreturn]] static void run_workload(char **words)
{
    if (!(words[0] = preload_find(WORKLOAD)))
        fail(EXIT_FAILURE, WORKLOAD " is missing from beside the library");
    execv(words[0], words);
    fail(EXIT_FAILURE, "cannot run %s: %s", words[0], strerror(errno));
}

[[noreturn]] static void become_workload(const struct carrier *carrier, const struct work *work,
                                         char *role, int count, char **operands)
{
    char **words =
        must(calloc(count + COUNT_OF(work->axes) + COUNT_OF(carrier->axes) + 6, sizeof *words));

    /* Attaching to the wire takes a while. */
    char *across[] = {role, "address=" HOSTS_SERVER_ADDRESS, "warm=500"};
    char **end = append(append(words + 1, across, COUNT_OF(across)), operands, count);
    end = append(end, work->axes, COUNT_OF(work->axes));
    if (work == &works[BULK] && has_axis(operands, "protocol=udp"))
        *end++ = "size=65507";
    append(end, carrier->axes, COUNT_OF(carrier->axes));

    unsetenv("LD_PRELOAD");
    if (carrier->under_shunt && role)
        keeper_start();
    if (carrier->under_shunt)
        preload_library();
    run_workload(words);
}

static json_t *measure(const struct carrier *carrier, const struct work *work, int count,
                       char **operands)
{
    int output[2], status;
    bool across = settings.wire[0];
    pid_t child, server = 0;

    fflush(stdout);
    if (across && (server = fork()) == 0) {
        hosts_enter_server();
        become_workload(carrier, work, "role=server", count, operands);
    }
    if (server < 0 || pipe2(output, O_CLOEXEC) != 0 || (child = fork()) < 0)
        fail(EXIT_FAILURE, "cannot start the workload: %s", strerror(errno));
    if (child == 0) {
        dup2(output[1], STDOUT_FILENO);
        become_workload(carrier, work, across ? "role=client" : NULL, count, operands);
    }
    close(output[1]);
    json_t *result = json_loadfd(output[0], 0, NULL);
    close(output[0]);
    waitpid(child, &status, 0);
    if (server && kill(server, SIGKILL) == 0)
        waitpid(server, NULL, 0);
    if (WIFEXITED(status) && WEXITSTATUS(status) == EXIT_USAGE)
        exit(EXIT_USAGE);
    if (!result)
        fail(EXIT_FAILURE, "could not measure %s for \"%s\"", work->name, carrier->title);
    return result;
}

static double figure(const json_t *row, int work, const char *name)
{
    return json_number_value(json_object_get(json_object_get(row, works[work].name), name));
}

static double microseconds(const json_t *row, const char *percentile)
{
    const json_t *all = json_object_get(json_object_get(row, works[LATENCY].name), "latency_ns");
    return json_number_value(json_object_get(all, percentile)) / 1e3;
}

static void print_row(const char *title, const json_t *row)
{
    printf("%-18s %8.3f %7.2f %7.2f %5.1f %9.2f %5.1f %9.1f %5.1f\n", title,
           microseconds(row, "50"), microseconds(row, "99"), microseconds(row, "99.9"),
           figure(row, LATENCY, "cores"), figure(row, RATE, "messages_per_s") / 1e6,
           figure(row, RATE, "cores"), figure(row, BULK, "bytes_per_s") * 8 / 1e9,
           figure(row, BULK, "cores"));
}

static void print_summary(const json_t *table)
{
    const json_t *shunt = json_object_get(table, "shunt");

    printf("\nA fast path carried %.0f%%, %.0f%% and %.0f%% of Shunt's bytes.\n"
           "CPU is the cores that both ends used. Bulk is sent in 128 KiB writes.\n",
           100 * figure(shunt, LATENCY, "fast_share"), 100 * figure(shunt, RATE, "fast_share"),
           100 * figure(shunt, BULK, "fast_share"));
}

static int bench(int count, char **operands)
{
    if (has_axis(operands, "help"))
        run_workload((char *[]){NULL, "help", NULL});

    json_t *table = must(json_object());
    size_t step = 0, steps = COUNT_OF(carriers) * COUNT_OF(works);
    bool progress = isatty(STDERR_FILENO);

    enter_private_network();
    if (settings.wire[0])
        hosts_make();
    for (const struct carrier *carrier = carriers; step < steps; carrier++) {
        if (carrier->one_host && settings.wire[0]) {
            step += COUNT_OF(works);
            continue;
        }
        json_t *row = must(json_object());

        for (const struct work *work = works; work < works + COUNT_OF(works); work++) {
            step++;
            if (progress)
                fprintf(stderr, "[%zu/%zu] %s: %s\033[K\r", step, steps, carrier->title,
                        work->name);
            json_object_set_new(row, work->name, measure(carrier, work, count, operands));
        }
        json_object_set_new(table, carrier->name, row);
        if (progress)
            fputs("\033[K", stderr);
        if (!as_json && carrier == carriers)
            printf("%18s %30s %15s %15s\n%18s %8s %7s %7s %5s %9s %5s %9s %5s\n", "",
                   "one-way latency, microseconds", "messages", "bulk", "", "median", "99%",
                   "99.9%", "CPU", "million/s", "CPU", "Gbit/s", "CPU");
        if (!as_json)
            print_row(carrier->title, row);
    }
    if (as_json && json_dumpf(table, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(12)) == 0)
        putchar('\n');
    else
        print_summary(table);
    json_decref(table);
    return EXIT_SUCCESS;
}

const struct command bench_command = {
    .name = "bench",
    .operands = "[AXIS=VALUE... | help]",
    .summary = "Measure Shunt beside the kernel, on this machine",
    .flags = (const struct flag[]){{"json", 'j', NULL, "Print the figures as JSON."}, {0}},
    .takes_settings = true,
    .take_flag = take_flag,
    .run = bench,
};
