/* shunt-keeper [IFACE[:dedicated],... | --check-wire]
 *
 * `shunt run` starts this, with the rdma path's key as standard input, and waits for it. It either
 * says on standard error what is missing and fails, or prints its ticket and leaves the real keeper
 * behind, in a session of its own. */
#include <err.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/auxv.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/sys.h"
#include "keeper/keeper.h"
#include "keeper/rdma_proof.h"
#include "keeper/wire.h"

static void drop_capabilities(void)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct none[_LINUX_CAPABILITY_U32S_3] = {0};

    if (sys(capset, &header, none))
        errx(1, "cannot give up its capabilities");
}

static void take_all_descriptors(void)
{
    struct rlimit limit;

    closefrom(STDERR_FILENO + 1);
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

/* A service manager signals all of a service's processes at once, which is when the keeper is
 * needed most. It follows its programs out. */
static void leave_session(void)
{
    static const int ignored[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGPIPE, SIGUSR1, SIGUSR2};
    int nothing = open("/dev/null", O_RDWR);

    setsid();
    for (size_t i = 0; i < COUNT_OF(ignored); i++)
        signal(ignored[i], SIG_IGN);
    if (nothing < 0 || chdir("/"))
        err(1, "cannot leave the session");
    for (int fd = 0; fd <= STDERR_FILENO; fd++)
        dup2(nothing, fd);
    if (nothing > STDERR_FILENO)
        close(nothing);
}

/* A program that turns into a daemon leaves a child that has not yet called us. One look can miss a
 * child that is in the middle of a fork or an exec. */
static bool heirs_remain(void)
{
    if (keeper_follow_heirs())
        return true;
    sys_sleep(20 * MILLISECOND);
    return keeper_follow_heirs();
}

int main(int argc, char **argv)
{
    struct keeper_ticket ticket;

    if (getauxval(AT_SECURE)) {
        clearenv();
        if (argc == 1)
            drop_capabilities();
    }
    if (argc == 2 && strcmp(argv[1], "--check-wire") == 0) {
        wire_check();
        return 0;
    }
    if (argc > 2 || (argc == 2 && argv[1][0] == '-'))
        errx(2, "this is the helper of `shunt run --wire` and `--rdma`, which start it");
    rdma_key_read(STDIN_FILENO);
    take_all_descriptors();
    if (!keeper_loop_open() || !keeper_listen(&ticket) || !keeper_follow(getppid()))
        err(1, "cannot start");
    if (argc == 2)
        wire_start(argv[1]);

    pid_t keeper = fork();
    if (keeper < 0)
        err(1, "cannot start");
    if (keeper > 0) {
        /* What was set up is now the child's, so nothing may be tidied on the way out. */
        _exit(write(STDOUT_FILENO, &ticket, sizeof ticket) != sizeof ticket);
    }
    leave_session();

    do
        keeper_loop_run();
    while (heirs_remain());
    return 0;
}
