#include "cli/keeper.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <spawn.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/settings.h"
#include "cli/command.h"
#include "cli/preload.h"
#include "control/keeper.h"
#include "shunt.h"

bool keeper_has_rdma_device(void)
{
    glob_t devices;
    bool found = glob("/sys/class/infiniband_verbs/uverbs*", 0, NULL, &devices) == 0;

    globfree(&devices);
    return found;
}

/* Returns a descriptor, or -1. With `explain`, it says what is wrong. */
static int open_key(bool explain)
{
    struct text name = setting_choices[setting_named("rdma-key") - setting_table].value;
    char *path = format("%.*s", (int)name.size, name.at);
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    struct stat file;

    if (fd < 0 && explain)
        complain("the rdma path needs a key, and cannot read %s: %m", path);
    if (fd >= 0 &&
        (fstat(fd, &file) || !S_ISREG(file.st_mode) || file.st_size < KEEPER_KEY_LEAST)) {
        if (explain)
            complain("the rdma path's key, %s, must be a file of %d bytes or more", path,
                     KEEPER_KEY_LEAST);
        close(exchange(&fd, -1));
    }
    free(path);
    return fd;
}

bool keeper_check_key(void)
{
    int key = open_key(true);

    return key >= 0 && close(key) == 0;
}

static pid_t spawn(char *path, char *argument, int key, int output)
{
    char *arguments[] = {path, argument, NULL}, *environment[] = {NULL};
    posix_spawn_file_actions_t actions;
    pid_t pid;

    posix_spawn_file_actions_init(&actions);
    if (key >= 0)
        posix_spawn_file_actions_adddup2(&actions, key, STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
    if (key < 0)
        posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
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
    pid_t pid = spawn(path, "--check-wire", -1, STDOUT_FILENO);
    int status = 1;

    free(path);
    return pid > 0 && waitpid(pid, &status, 0) == pid && status == 0;
}

/* If it fails, the keeper or spawn() has said why. */
static bool launch(char *path, char *argument, int key)
{
    char ticket[sizeof(struct keeper_ticket) + 1] = "";
    int ends[2];

    if (pipe2(ends, O_CLOEXEC))
        fail(1, "cannot run %s: %s", path, strerror(errno));
    pid_t pid = spawn(path, argument, key, ends[1]);
    close(ends[1]);
    ssize_t size = read(ends[0], ticket, sizeof(struct keeper_ticket));
    close(ends[0]);
    if (pid > 0)
        waitpid(pid, NULL, 0);
    return size == sizeof(struct keeper_ticket) && setenv(KEEPER_VARIABLE, ticket, true) == 0;
}

/* Only the running program shows whether it asks for SDP. So a host that is set up for the rdma
 * path gives each a keeper, and one that cannot have it runs all the same. */
void keeper_start(void)
{
    bool wire = settings.paths & 1U << SHUNT_PATH_WIRE,
         rdma = settings.paths & 1U << SHUNT_PATH_RDMA;
    int key = (rdma || settings.sdp_paths) && keeper_has_rdma_device() ? open_key(rdma) : -1;

    if (!wire && !rdma && key < 0)
        return;
    if (wire && !settings.wire[0])
        fail(EXIT_USAGE, "the wire path needs interfaces: name them with --wire");

    char *path = preload_find(KEEPER_PROGRAM);
    if (!wire && !rdma) {
        if (path && access(path, X_OK) == 0)
            launch(path, NULL, key);
    } else if (!path) {
        fail(1, "cannot find " KEEPER_PROGRAM " beside libshunt.so");
    } else if (!launch(path, wire ? settings.wire : NULL, key)) {
        exit(1);
    }
    free(path);
    if (key >= 0)
        close(key);
}
