#include "support/test.h"

#include <fcntl.h>
#include <grp.h>
#include <net/if.h>
#include <sched.h>
#include <stdarg.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

void stay_on_core(int core)
{
    cpu_set_t one = {};

    CPU_SET(core, &one);
    OK(sched_setaffinity(0, sizeof one, &one));
}

void sleep_ms(unsigned milliseconds)
{
    struct timespec left = clock_to_timespec(milliseconds * MILLISECOND);
    while (nanosleep(&left, &left) != 0)
        continue;
}

int reap(pid_t pid)
{
    int status;
    OK(TEMP_FAILURE_RETRY(waitpid(pid, &status, 0)));
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

void shell(const char *format, ...)
{
    char command[4096];
    va_list arguments;
    va_start(arguments, format);
    CHECK_LE(vsnprintf(command, sizeof command, format, arguments), sizeof command - 1);
    va_end(arguments);
    IN_CHILD (child) {
        /* The command gets none of the case's sockets, which would otherwise have to retreat. */
        closefrom(3);
        char *environment[] = {"PATH=/usr/sbin:/usr/bin:/sbin:/bin", NULL};
        OK(execle("/bin/sh", "sh", "-ec", command, NULL, environment));
    }
    int status = reap(child);
    if (status != 0)
        FAIL("`%s` ended with status %d", command, status);
}

bool is_asleep(pid_t tid)
{
    char text[512];
    snprintf(text, sizeof text, "/proc/%d/stat", tid);
    int fd = OK(open(text, O_RDONLY | O_CLOEXEC));
    text[OK(read(fd, text, sizeof text - 1))] = 0;
    close(fd);
    return strstr(text, ") S ") != NULL;
}

void await_asleep(pid_t tid)
{
    WAIT_UNTIL(is_asleep(tid));
}

static void write_text(const char *path, const char *text)
{
    int fd = OK(open(path, O_WRONLY | O_CLOEXEC));
    OK(write(fd, text, strlen(text)));
    close(fd);
}

static void map_to_root(const char *path, unsigned id)
{
    char line[32];
    snprintf(line, sizeof line, "0 %u 1", id);
    write_text(path, line);
}

bool enter_user_namespace(int others)
{
    unsigned user = geteuid(), group = getegid();
    if (unshare(CLONE_NEWUSER | others) != 0)
        return false;
    write_text("/proc/self/setgroups", "deny");
    map_to_root("/proc/self/uid_map", user);
    map_to_root("/proc/self/gid_map", group);
    return true;
}

void enter_private_network(void)
{
    char current[64] = "";
    const char *given = getenv("TEST_NETWORK");

    /* A launcher has made one, and its keeper serves no other. */
    if (given && readlink("/proc/self/ns/net", current, sizeof current - 1) > 0 &&
        strcmp(given, current) == 0)
        return;
    /* Soft-RoCE works only in the first namespace, which in a guest of the lab is private too. */
    if (getenv("LAB_GUEST") && getenv("SHUNT_KEEPER") &&
        access("/sys/class/infiniband/rxe0", F_OK) == 0)
        return;
    if (unshare(CLONE_NEWNET) != 0 && !enter_user_namespace(CLONE_NEWNET))
        skip("needs root or user namespaces, to make a network namespace");
    /* A Unix socket, so that the case's own socket is the first that Shunt sees. */
    int fd = OK(socket(AF_UNIX, SOCK_DGRAM, 0));
    OK(ioctl(fd, SIOCSIFFLAGS, &(struct ifreq){.ifr_name = "lo", .ifr_flags = IFF_UP}));
    close(fd);
}

void need_other_users(void)
{
    if (setgroups(0, NULL) != 0)
        skip("needs root, to change user");
}

void become_user(uid_t user)
{
    need_other_users();
    OK(setgid(user));
    OK(setuid(user));
}

static unsigned variable(const char *name, unsigned usual)
{
    const char *text = getenv(name);
    return text ? (unsigned)strtoul(text, NULL, 10) : usual;
}

unsigned first_seed(void)
{
    return variable("TEST_SEED", 1);
}

unsigned round_count(unsigned usual)
{
    return variable("TEST_ROUNDS", usual);
}
