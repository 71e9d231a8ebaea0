#include "support/ends.h"

#include "support/board.h"
#include "support/net.h"
#include "support/path.h"

#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>

enum side {
    CLIENT,
    SERVER,
    NEITHER,
};

static const struct {
    const char *name, *label, *launcher;
} sides[] = {
    [CLIENT] = {"client", "client: ", "TEST_CLIENT"},
    [SERVER] = {"server", "server: ", "TEST_SERVER"},
    [NEITHER] = {"", "", ""},
};

static enum side side = NEITHER;

bool is_client(void)
{
    return side == CLIENT;
}

bool is_server(void)
{
    return side == SERVER;
}

const char *ends_label(void)
{
    return sides[side].label;
}

void ends_become(const char *name)
{
    side = strcmp(name, sides[CLIENT].name) == 0 ? CLIENT : SERVER;
}

[[noreturn]] static void launch(const char *name, int board_fd)
{
    char program[4096] = "", fd_text[16], script[4096];
    OK(readlink("/proc/self/exe", program, sizeof program - 1));
    snprintf(fd_text, sizeof fd_text, "%d", board_fd);
    OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
    if (!under_shunt())
        unsetenv("LD_PRELOAD");
    const char *launcher = getenv(sides[side].launcher);
    snprintf(script, sizeof script, "exec %s \"$0\" \"$@\"", launcher ? launcher : "");
    const char *words[] = {"/bin/sh",        "-c",    script, program, "--end",
                           sides[side].name, fd_text, name,   NULL};
    const char **command = launcher ? words : words + 3;
    execv(command[0], (char **)command);
    FAIL("cannot run %s: %m", command[0]);
}

void ends_supervise(const char *name, int board_fd)
{
    pid_t pids[2];
    for (enum side each = CLIENT; each <= SERVER; each++) {
        IN_CHILD (child) {
            side = each;
            launch(name, board_fd);
        }
        pids[each] = child;
    }
    for (int left = 2; left > 0; left--) {
        siginfo_t ended;
        OK(waitid(P_ALL, 0, &ended, WEXITED | WNOWAIT));
        side = ended.si_pid == pids[CLIENT] ? CLIENT : SERVER;
        int exit_status = reap(ended.si_pid);
        CHECK_EQ(exit_status, board->ends[side].status);
        store_release(&board->ends[side].gone, true);
    }
}

long trade(long value)
{
    struct board_end *own = &board->ends[side], *other = &board->ends[!side];
    uint32_t meeting = own->meetings + 1;
    own->told[meeting % 2] = value;
    store_release(&own->meetings, meeting);
    WAIT_UNTIL(load_acquire(&other->meetings) >= meeting);
    return other->told[meeting % 2];
}

void meet(void)
{
    trade(0);
}

void expect_status(int status)
{
    board->ends[side].status = status;
}

void await_other_gone(void)
{
    WAIT_UNTIL(load_acquire(&board->ends[!side].gone));
}

int ends_connect(void)
{
    if (is_client())
        return tcp_connect(server_host(), (int)trade(0));
    int listener = tcp_listen(server_host(), 0);
    trade(port_of(listener));
    int fd = OK(accept(listener, NULL, NULL));
    close(listener);
    return fd;
}

void ends_promote(int fd)
{
    shunt_promote(fd, 0);
    meet();
    promote(fd);
    meet();
}

void ends_prove_fast(int fd)
{
    struct shunt_info before = info_of(fd);
    for (uint64_t began = clock_now();;) {
        char byte = '?';
        CHECK_EQ(write(fd, &byte, 1), 1);
        meet(); /* so that neither reader is asleep when its byte is sent */
        CHECK_EQ(read(fd, &byte, 1), 1);
        CHECK_EQ(byte, '?');
        bool proved = went_fast_both_ways(fd, &before, began);
        if (trade(proved) && proved)
            return;
    }
}

int ends_promoted(void)
{
    int fd = ends_connect();
    ends_promote(fd);
    ends_prove_fast(fd);
    return fd;
}
