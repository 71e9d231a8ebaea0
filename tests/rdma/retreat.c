/* Every way back to the kernel, with unread bytes in the rings. */
#include "common.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/ioctl.h>

#define UNREAD (200 * KIB)
#define READ_FIRST 1234

static void send_unread(int fd)
{
    send_pattern(fd, 0, UNREAD);
    CHECK_FAST_SENT(fd, UNREAD);
}

static void finish_both_ways(int fd)
{
    send_pattern(fd, UNREAD, 1000);
    recv_pattern(fd, READ_FIRST, UNREAD - READ_FIRST + 1000);
}

static void in_a_fork_child(int fd)
{
    IN_CHILD (child)
        finish_both_ways(fd);
    CHECK_EQ(reap(child), 0);
}

static void after_shunt_off(int fd)
{
    shell("%s off %d >/dev/null", SHUNT_PROGRAM, getpid());
    await_reason(fd, "off");
    finish_both_ways(fd);
}

static void by_a_passed_descriptor(int fd)
{
    union {
        struct cmsghdr header;
        int words[CMSG_SPACE(sizeof fd) / sizeof fd];
    } rights = {{CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS}};
    struct msghdr message = {.msg_control = &rights, .msg_controllen = sizeof rights};
    int pair[2], *carried = &rights.words[CMSG_LEN(0) / sizeof fd];

    *carried = fd;
    OK(socketpair(AF_UNIX, SOCK_DGRAM, 0, pair));
    OK(sendmsg(pair[0], &message, 0));
    close(fd);
    OK(recvmsg(pair[1], &message, 0));
    finish_both_ways(*carried);
}

static const struct {
    const char *name;
    void (*go_on)(int fd);
} ways[] = {
    {"fork", in_a_fork_child}, {"off", after_shunt_off}, {"passed", by_a_passed_descriptor}};

TEST_ENDS_EACH(retreat_loses_and_repeats_nothing, ways)
{
    int fd = ends_promoted();

    send_unread(fd);
    recv_pattern(fd, 0, READ_FIRST);
    meet();
    (is_client() ? row->go_on : finish_both_ways)(fd);
    meet();
}

TEST_ENDS(retreat_for_exec_of_a_program_without_shunt)
{
    int fd = ends_promoted();

    send_unread(fd);
    meet();
    if (is_server()) {
        OK(dup2(fd, STDIN_FILENO));
        OK(dup2(fd, STDOUT_FILENO));
        OK(execve("/bin/cat", (char *[]){"cat", NULL}, NULL));
    }
    OK(shutdown(fd, SHUT_WR));
    recv_pattern(fd, 0, UNREAD);
    recv_pattern(fd, 0, UNREAD);
    recv_end_of_stream(fd);
}

/* The receiver is stopped meanwhile, so only the two keepers can act. */
TEST_ENDS(retreat_of_a_killed_sender_delivers_every_accepted_byte)
{
    int fd = ends_promoted();
    pid_t other = (pid_t)trade(getpid());

    if (is_client()) {
        send_unread(fd);
        meet();
        OK(kill(other, SIGSTOP));
        for (int i = 0; i < 1000; i++)
            send_pattern(fd, UNREAD + i, 1);
        expect_status(128 + SIGKILL);
        IN_CHILD (waker) {
            close(fd);
            sleep_ms(500);
            kill(other, SIGCONT);
        }
        raise(SIGKILL);
    }
    recv_pattern(fd, 0, READ_FIRST);
    meet();
    await_other_gone();
    recv_pattern(fd, READ_FIRST, UNREAD - READ_FIRST + 1000);
    recv_end_of_stream(fd);
}

TEST_ENDS(retreat_at_a_close_with_unread_input_resets)
{
    int fd = ends_promoted();
    char byte;

    send_pattern(fd, 0, 100);
    CHECK(poll_one(fd, POLLIN, PATIENCE_MS));
    meet();
    if (is_client())
        close(fd);
    meet();
    if (is_server()) {
        recv_pattern(fd, 0, 100);
        CHECK_ERRNO(read(fd, &byte, 1), ECONNRESET);
    }
}
