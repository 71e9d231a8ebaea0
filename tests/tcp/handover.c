/* A process's life goes on around a promoted connection that holds unread bytes both ways. Each row
 * does something to the server, after which it or its successor must echo the whole stream. */
#include "common.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <spawn.h>
#include <sys/prctl.h>

/* Shells take only one digit. */
#define PASSED 9
#define PASSED_TEXT "9"

static char *echo_words[] = {ECHO_PROGRAM, PASSED_TEXT, NULL};
static char *cat_words[] = {"cat", NULL};
static char *no_words[] = {NULL};

static void pass(int fd)
{
    OK(dup2(fd, PASSED));
    OK(close(fd));
}

static void fork_child_goes_on(int fd)
{
    IN_CHILD (child)
        echo(fd);
    OK(close(fd));
    CHECK_EQ(reap(child), 0);
}

static void fork_parent_goes_on(int fd)
{
    IN_CHILD (child)
        OK(close(fd));
    echo(fd);
    CHECK_EQ(reap(child), 0);
}

static void fork_parent_keeps_its_copy(int fd)
{
    IN_CHILD (child)
        echo(fd);
    CHECK_EQ(reap(child), 0);
}

static void fork_parent_is_killed(int fd)
{
    expect_status(128 + SIGKILL);
    pid_t parent = getpid();
    IN_CHILD (child) {
        WAIT_UNTIL(getppid() != parent);
        echo(fd);
    }
    raise(SIGKILL);
}

static void echo_some(int fd, size_t size)
{
    char buffer[64];
    CHECK_EQ(recv(fd, buffer, size, MSG_WAITALL), size);
    CHECK_EQ(write(fd, buffer, size), size);
}

static void fork_both_take_turns(int fd)
{
    for (int turn = 0; turn < 3; turn++) {
        echo_some(fd, 4);
        IN_CHILD (child)
            echo_some(fd, 6);
        CHECK_EQ(reap(child), 0);
    }
    echo(fd);
}

static void echo_in(pid_t child, int fd)
{
    if (OK(child) == 0) {
        echo(fd);
        _exit(0);
    }
    OK(close(fd));
    CHECK_EQ(reap(child), 0);
}

static void fork_without_handlers(int fd)
{
    echo_in(_Fork(), fd);
}

static void fork_by_syscall(int fd)
{
    echo_in((pid_t)syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0), fd);
}

static void become_daemon(int fd)
{
    OK(daemon(0, 1));
    echo(fd);
    _exit(0);
}

static void exec_cat_with(int fd, char **environment)
{
    OK(dup2(fd, 0));
    OK(dup2(fd, 1));
    OK(close(fd));
    OK(execve("/bin/cat", cat_words, environment));
}

static void exec_cat(int fd)
{
    exec_cat_with(fd, environ);
}

static void exec_cat_without_environment(int fd)
{
    exec_cat_with(fd, no_words);
}

#define RUNS(name, call)     \
    static void name(int fd) \
    {                        \
        pass(fd);            \
        CHECK_EQ(call, 0);   \
    }
RUNS(exec_static, execl(ECHO_STATIC_PROGRAM, "echo", PASSED_TEXT, NULL))
RUNS(exec_by_execv, execv(ECHO_PROGRAM, echo_words))
RUNS(exec_by_execvp, execvp(ECHO_PROGRAM, echo_words))
RUNS(exec_by_execvpe, execvpe(ECHO_PROGRAM, echo_words, no_words))
RUNS(exec_by_execlp, execlp(ECHO_PROGRAM, "echo", PASSED_TEXT, NULL))
RUNS(exec_by_execle, execle(ECHO_PROGRAM, "echo", PASSED_TEXT, NULL, no_words))
RUNS(exec_by_fexecve, fexecve(OK(open(ECHO_PROGRAM, O_RDONLY)), echo_words, no_words))
RUNS(exec_by_execveat, execveat(AT_FDCWD, ECHO_PROGRAM, echo_words, no_words, 0))
RUNS(exec_by_syscall, syscall(SYS_execve, ECHO_PROGRAM, echo_words, no_words))
RUNS(run_by_system, system("cat <&" PASSED_TEXT " >&" PASSED_TEXT))
RUNS(run_by_popen, pclose(popen("cat <&" PASSED_TEXT " >&" PASSED_TEXT, "r")))

static void exec_fails(int fd)
{
    CHECK_ERRNO(execv("/proc/nonexistent", cat_words), ENOENT);
    echo(fd);
}

static void exec_after_fork(int fd)
{
    IN_CHILD (child)
        exec_cat_without_environment(fd);
    CHECK_EQ(reap(child), 0);
}

static void exec_after_vfork(int fd)
{
    OK(fcntl(fd, F_SETFD, FD_CLOEXEC));
    // NOLINTBEGIN(clang-analyzer-unix.Vfork): programs do rearrange descriptors here
    pid_t child = vfork();
    if (child == 0) {
        dup2(fd, PASSED);
        close(fd);
        execve(ECHO_PROGRAM, echo_words, no_words);
        _exit(1);
    }
    // NOLINTEND(clang-analyzer-unix.Vfork)
    CHECK_EQ(reap(child), 0);
}

static void spawn_inheriting(int fd)
{
    pid_t child;
    pass(fd);
    CHECK_EQ(posix_spawnp(&child, ECHO_PROGRAM, NULL, NULL, echo_words, environ), 0);
    CHECK_EQ(reap(child), 0);
}

static void spawn_with_file_actions(int fd)
{
    pid_t child;
    posix_spawn_file_actions_t actions;
    OK(fcntl(fd, F_SETFD, FD_CLOEXEC));
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, fd, PASSED);
    CHECK_EQ(posix_spawn(&child, ECHO_PROGRAM, &actions, NULL, echo_words, no_words), 0);
    CHECK_EQ(reap(child), 0);
}

static void send_rights(int fd, char **environment, bool batched)
{
    int channel[2];
    OK(fcntl(fd, F_SETFD, FD_CLOEXEC));
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, channel));
    IN_CHILD (child) {
        pass(channel[1]);
        OK(execle(ECHO_PROGRAM, "echo", PASSED_TEXT, "receive", NULL, environment));
    }
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(sizeof fd)];
    } control = {{CMSG_LEN(sizeof fd), SOL_SOCKET, SCM_RIGHTS}};
    memcpy(CMSG_DATA(&control.header), &fd, sizeof fd);
    struct mmsghdr one = {{NULL, 0, &(struct iovec){"x", 1}, 1, &control, sizeof control, 0}, 0};
    CHECK_EQ(batched ? sendmmsg(channel[0], &one, 1, 0) : sendmsg(channel[0], &one.msg_hdr, 0), 1);
    OK(close(fd));
    CHECK_EQ(reap(child), 0);
}

static void rights_to_a_like_process(int fd)
{
    send_rights(fd, environ, false);
}

static void rights_to_a_plain_process(int fd)
{
    send_rights(fd, no_words, false);
}

static void rights_by_sendmmsg(int fd)
{
    send_rights(fd, no_words, true);
}

#define COPIES(name, call)                      \
    static void name(int fd)                    \
    {                                           \
        int copy = (int)OK(call);               \
        for (int turn = 0; turn < 4; turn++)    \
            echo_some(turn % 2 ? fd : copy, 5); \
        OK(close(fd));                          \
        echo(copy);                             \
    }
COPIES(copy_by_dup, dup(fd))
COPIES(copy_by_dup2, dup2(fd, 700))
COPIES(copy_by_dup3, dup3(fd, PASSED, O_CLOEXEC))
COPIES(copy_by_fcntl, fcntl(fd, F_DUPFD, 100))
COPIES(copy_by_fcntl64, fcntl64(fd, F_DUPFD_CLOEXEC, 0))
COPIES(copy_by_syscall, syscall(SYS_dup, fd))

static void stdio_on_standard_streams(int fd)
{
    OK(dup2(fd, 0));
    OK(dup2(fd, 1));
    setbuf(stdout, NULL);
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    for (int byte; (byte = getchar()) != EOF;)
        putchar(byte);
}

static void install_sandbox(bool by_prctl)
{
#define ALLOW(call) \
    BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_##call, 0, 1), BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)
    /* As in sshd's, any other call is fatal. */
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        ALLOW(read),
        ALLOW(write),
        ALLOW(close),
        ALLOW(exit_group),
        ALLOW(clock_gettime),
        BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS),
    };
    struct sock_fprog filter = {COUNT_OF(rules), rules};
    OK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
    OK(by_prctl
           ? prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter)
           : syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &filter));
}

static void sandbox_in_a_child(int fd)
{
    IN_CHILD (child) {
        install_sandbox(true);
        echo(fd);
        OK(close(fd));
    }
    CHECK_EQ(reap(child), 0);
}

static void enter_empty_root(void)
{
    OK(chroot("/proc/self/fdinfo"));
    OK(chdir("/"));
}

static void close_all_but(int fd)
{
    for (int other = 3; other < 1024; other++)
        if (other != fd)
            close(other);
    closefrom(fd + 1);
}

static long echo_call(int fd)
{
    echo(fd);
    return 0;
}

static void main_thread_exits(int fd)
{
    static struct call echoer;
    call_start(&echoer, echo_call, fd);
    pthread_exit(NULL);
}

static void stop_for_a_while(void)
{
    pid_t parent = getpid();
    IN_CHILD (child) {
        OK(kill(parent, SIGSTOP));
        sleep_ms(3 * QUIET_MS);
        OK(kill(parent, SIGCONT));
    }
    CHECK_EQ(reap(child), 0);
}

#define FIRST(name, step)    \
    static void name(int fd) \
    {                        \
        step;                \
        echo(fd);            \
    }
FIRST(change_user, become_user(NOBODY))
FIRST(change_root, enter_empty_root())
FIRST(unshare_user, OK(unshare(CLONE_NEWUSER)))
FIRST(unshare_pids, OK(unshare(CLONE_NEWPID)))
FIRST(unshare_network, OK(unshare(CLONE_NEWNET)))
FIRST(unshare_files, OK(unshare(CLONE_FILES)))
FIRST(join_mounts, OK(unshare(CLONE_NEWNS)); OK(setns(OK(open("/proc/self/ns/mnt", 0)), 0)))
FIRST(sandbox_by_prctl, install_sandbox(true))
FIRST(sandbox_by_syscall, install_sandbox(false))
FIRST(no_more_descriptors, limit(RLIMIT_NOFILE, 0))
FIRST(close_every_other, close_all_but(fd))
FIRST(stopped, stop_for_a_while())

// clang-format off
#define ROW(name) {#name, name}
// clang-format on

static const struct {
    const char *name;
    void (*serve)(int fd);
} handovers[] = {
    ROW(fork_child_goes_on),
    ROW(fork_parent_goes_on),
    ROW(fork_parent_keeps_its_copy),
    ROW(fork_parent_is_killed),
    ROW(fork_both_take_turns),
    ROW(fork_without_handlers),
    ROW(fork_by_syscall),
    ROW(become_daemon),
    ROW(exec_cat),
    ROW(exec_cat_without_environment),
    ROW(exec_static),
    ROW(exec_by_execv),
    ROW(exec_by_execvp),
    ROW(exec_by_execvpe),
    ROW(exec_by_execlp),
    ROW(exec_by_execle),
    ROW(exec_by_fexecve),
    ROW(exec_by_execveat),
    ROW(exec_by_syscall),
    ROW(exec_fails),
    ROW(exec_after_fork),
    ROW(exec_after_vfork),
    ROW(run_by_system),
    ROW(run_by_popen),
    ROW(spawn_inheriting),
    ROW(spawn_with_file_actions),
    ROW(rights_to_a_like_process),
    ROW(rights_to_a_plain_process),
    ROW(rights_by_sendmmsg),
    ROW(copy_by_dup),
    ROW(copy_by_dup2),
    ROW(copy_by_dup3),
    ROW(copy_by_fcntl),
    ROW(copy_by_fcntl64),
    ROW(copy_by_syscall),
    ROW(stdio_on_standard_streams),
    ROW(change_user),
    ROW(change_root),
    ROW(unshare_user),
    ROW(unshare_pids),
    ROW(unshare_network),
    ROW(unshare_files),
    ROW(join_mounts),
    ROW(sandbox_by_prctl),
    ROW(sandbox_by_syscall),
    ROW(sandbox_in_a_child),
    ROW(no_more_descriptors),
    ROW(close_every_other),
    ROW(main_thread_exits),
    ROW(stopped),
};

TEST_ENDS_EACH(stream_survives, handovers)
{
    int fd = ends_loaded();
    if (is_server()) {
        row->serve(fd);
        return;
    }
    recv_pattern(fd, 0, UNREAD); /* the server's own */
    recv_pattern(fd, 0, UNREAD); /* the echo */
    for (uint64_t round = 0; round < 300; round++)
        check_echo(fd, round, 1 + round % 7);
    send_pattern(fd, 0, 100);
    OK(shutdown(fd, SHUT_WR));
    recv_pattern(fd, 0, 100);
    recv_end_of_stream(fd);
}
