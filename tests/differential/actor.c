/* An actor's main loop, and the calls that make and end processes. */
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "op.h"

const char *text;
static struct mailbox *mailboxes, *mine;
static const char *program;
static volatile sig_atomic_t sigpipes;

static void count_sigpipe(int number)
{
    (void)number;
    sigpipes++;
}

static uint64_t open_descriptors(void)
{
    uint64_t open = 0;
    for (int fd = 0; fd < FDS; fd++)
        open |= (uint64_t)(fcntl(fd, F_GETFD) >= 0) << fd;
    return open;
}

/* A new process answers in its own mailbox, as does the new program after an exec. */
static void become(int actor)
{
    mine = &mailboxes[actor];
    mine->pid = getpid();
    mine->result = (struct result){.detail = open_descriptors()};
}

static long call_fork(const struct op *op)
{
    pid_t child = fork();
    if (child == 0)
        become(op->other);
    return child < 0 ? -1 : 0;
}

static long call_spawn(void)
{
    char *arguments[] = {"true", NULL};
    pid_t child;
    int status = -1;
    if (posix_spawn(&child, "/bin/true", NULL, NULL, arguments, environ) == 0)
        waitpid(child, &status, 0);
    return status;
}

static long call_exec(const struct op *op)
{
    char actor[] = {(char)('0' + op->actor), 0};
    char *arguments[] = {(char *)program, actor, NULL}, *nothing[] = {NULL};
    return execve(program, arguments, op->how ? nothing : environ);
}

static long call_exit(const struct op *op)
{
    if (op->how == EXIT_BY_EXIT)
        exit(0);
    if (op->how == EXIT_AT_ONCE)
        _exit(0);
    return kill(getpid(), SIGKILL);
}

static long call(const struct op *op, struct result *result)
{
    if (op->call <= CALL_SEND_ALL)
        return transfer_send(op);
    if (op->call <= CALL_RECV_ALL)
        return transfer_receive(op, result);
    if (op->call <= CALL_EPOLL_CTL)
        return waits_call(op, result);
    switch (op->call) {
    case CALL_FORK:
        return call_fork(op);
    case CALL_SPAWN:
        return call_spawn();
    case CALL_EXEC:
        return call_exec(op);
    case CALL_EXIT:
        return call_exit(op);
    default:
        return sockets_call(op, result);
    }
}

static void *perform(void *unused)
{
    struct mailbox *asked = mine;
    struct op op = asked->op;
    struct result result = {0};
    sigpipes = 0;
    errno = EDOM;
    result.value = call(&op, &result);
    result.error = errno;
    result.sigpipes = sigpipes;
    if (mine == asked)
        mine->result = result;
    return unused;
}

int main(int argc, char **argv)
{
    mailboxes =
        mmap(NULL, ACTORS * sizeof *mailboxes, PROT_READ | PROT_WRITE, MAP_SHARED, FD_MAILBOXES, 0);
    text = mmap(NULL, TEXT_SIZE, PROT_READ, MAP_SHARED, FD_TEXT, 0);
    if (argc != 2 || mailboxes == MAP_FAILED || text == MAP_FAILED) {
        fputs("Only the differential tester starts this program.\n", stderr);
        return 2;
    }
    program = argv[0];
    signal(SIGPIPE, count_sigpipe);
    become(argv[1][0] - '0');

    for (;;) {
        sem_post(&mine->done);
        while (sem_wait(&mine->posted))
            ;
        pthread_t thread;
        if (mine->op.in_thread && pthread_create(&thread, NULL, perform, NULL) == 0)
            pthread_join(thread, NULL);
        else
            perform(NULL);
    }
}
