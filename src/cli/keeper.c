#include "cli/keeper.h"

#include <errno.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/settings.h"
#include "cli/command.h"
#include "cli/preload.h"
#include "control/keeper.h"
#include "shunt.h"

static pid_t spawn(char *path, char *argument, int output)
{
    char *arguments[] = {path, argument, NULL}, *environment[] = {NULL};
    posix_spawn_file_actions_t actions;
    pid_t pid;

    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
    int error = posix_spawn(&pid, path, &actions, NULL, arguments, environment);
    if (error)
        complain("cannot run %s: %s%s", path, strerror(error),
                 error == EACCES ? " (join the group that owns it)" : "");
    posix_spawn_file_actions_destroy(&actions);
    return error ? -1 : pid;
}

bool keeper_check_wire(void)
{
    char *path = preload_find(KEEPER_PROGRAM);
    pid_t pid = spawn(path, "--check-wire", STDOUT_FILENO);
    int status = 1;

    free(path);
    return pid > 0 && waitpid(pid, &status, 0) == pid && status == 0;
}

void keeper_start(void)
{
    bool wire = settings.paths & 1U << SHUNT_PATH_WIRE;
    char ticket[sizeof(struct keeper_ticket) + 1] = "";
    int ends[2];

    if (!wire && !(settings.paths & 1U << SHUNT_PATH_RDMA))
        return;
    if (wire && !settings.wire[0])
        fail(EXIT_USAGE, "the wire path needs interfaces: name them with --wire");
    char *path = preload_find(KEEPER_PROGRAM);
    if (!path)
        fail(1, "cannot find " KEEPER_PROGRAM " beside libshunt.so");
    if (pipe2(ends, O_CLOEXEC))
        fail(1, "cannot run %s: %s", path, strerror(errno));

    pid_t pid = spawn(path, wire ? settings.wire : NULL, ends[1]);
    if (pid < 0)
        exit(1);
    close(ends[1]);
    ssize_t size = read(ends[0], ticket, sizeof(struct keeper_ticket));
    close(ends[0]);
    waitpid(pid, NULL, 0);
    free(path);
    if (size != sizeof(struct keeper_ticket))
        exit(1); /* it has said why */
    setenv(KEEPER_VARIABLE, ticket, true);
}
