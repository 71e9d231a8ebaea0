/* The keeper as any service meets it: who may talk to it, and when it ends. */
#include <signal.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>

#include "control/keeper.h"
#include "path/wire/connection.h"
#include "support/net.h"

struct started {
    pid_t program;
    int release; /* the program ends when this is closed */
};

/* Runs the keeper from a shell, which stands for the program, and takes its ticket. */
static struct started start(const char *then)
{
    int in[2], out[2];

    OK(pipe(in));
    OK(pipe(out));
    IN_CHILD (pid) {
        char command[1024];
        dup2(in[0], STDIN_FILENO);
        dup2(out[1], STDOUT_FILENO);
        closefrom(3);
        snprintf(command, sizeof command,
                 "export SHUNT_KEEPER=$(exec %s); printf $SHUNT_KEEPER; %s", KEEPER_PROGRAM, then);
        execl("/bin/sh", "sh", "-c", command, NULL);
    }
    close(out[1]);
    CHECK_EQ(read(out[0], settings.keeper, sizeof settings.keeper), sizeof(struct keeper_ticket));
    return (struct started){pid, in[1]};
}

static int keeper_pidfd(void)
{
    char command[128];
    int pid = 0;

    /* SO_PEERCRED would name the process that listened, which has gone. */
    snprintf(command, sizeof command, "ss -Hxlp | grep %.16s | grep -o 'pid=[0-9]*'",
             settings.keeper);
    FILE *output = popen(command, "r");
    CHECK(fgets(command, sizeof command, output));
    pclose(output);
    pid = (int)strtol(command + strlen("pid="), NULL, 10);
    return (int)OK(syscall(SYS_pidfd_open, pid, 0));
}

TEST(ends_with_its_last_program)
{
    struct started started = start("read line");
    int link = OK(keeper_connect()), death = keeper_pidfd();

    close(started.release);
    reap(started.program);
    CHECK_EQ(keeper_call(link, &(struct keeper_message){.service = KEEPER_SERVICES}, NULL),
             -ENOSYS);
    close(link);
    CHECK(poll_one(death, POLLIN, PATIENCE_MS));
}

TEST(stays_for_a_daemon)
{
    struct started started = start("exec 3<&0; cat <&3 & sleep 0.1");

    reap(started.program);
    int death = keeper_pidfd();
    CHECK_EQ(poll_one(death, POLLIN, 100), 0);
    close(started.release);
    CHECK(poll_one(death, POLLIN, PATIENCE_MS));
}

TEST(wants_the_secret)
{
    struct keeper_ticket *ticket = (struct keeper_ticket *)settings.keeper;

    start("read line");
    ticket->program_secret[31] ^= 1;
    CHECK_EQ(keeper_connect(), -EACCES);
    ticket->program_secret[31] ^= 1;
    ticket->keeper_secret[0] ^= 1;
    CHECK_EQ(keeper_connect(), -EACCES);
    ticket->keeper_secret[0] ^= 1;
    OK(keeper_connect());
}

TEST(drops_a_link_that_sends_nonsense)
{
    char reply;

    start("read line");
    int link = OK(keeper_connect());
    OK(send(link, "?", 1, 0));
    CHECK_EQ(recv(link, &reply, 1, 0), 0);
    OK(keeper_connect());
}

TEST(repairs_nothing_without_the_wire)
{
    start("read line");
    struct pair pair = tcp_pair();
    struct keeper_message request = {
        .service = KEEPER_WIRE_STREAM, .fds = {pair.client}, .fd_count = 1};
    int link = OK(keeper_connect());

    request.op = CONNECTION_PROBE;
    CHECK_EQ(keeper_call(link, &request, NULL), -EXDEV);
    request.op = CONNECTION_TAKE;
    CHECK_EQ(keeper_call(link, &request, NULL), -EXDEV);
}

TEST(does_not_linger_over_a_socket)
{
    start("read line");
    int link = OK(keeper_connect()), keeper = keeper_pidfd();
    struct pair pair = tcp_pair();
    struct keeper_message request = {
        .service = KEEPER_SERVICES, .notice = true, .fds = {pair.client}, .fd_count = 1};
    struct linger linger = {.l_onoff = 1, .l_linger = 60};
    size_t sent = send_until_full(pair.client, 0);

    /* The keeper's copy is to be the last. */
    OK(setsockopt(pair.client, SOL_SOCKET, SO_LINGER, &linger, sizeof linger));
    OK(syscall(SYS_pidfd_send_signal, keeper, SIGSTOP, NULL, 0));
    OK(keeper_send(link, &request));
    close(pair.client);
    OK(syscall(SYS_pidfd_send_signal, keeper, SIGCONT, NULL, 0));
    CHECK_EQ(keeper_call(link, &(struct keeper_message){.service = KEEPER_SERVICES}, NULL),
             -ENOSYS);
    recv_pattern(pair.server, 0, sent);
    recv_end_of_stream(pair.server);
}
