#include "cli/watch/access.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "cli/command.h"
#include "cli/watch/kernel.h"

#define DATA_MOST (1 << 20) /* of the library's writable mapping */

struct reader {
    struct stats_walk walk;
    struct process_reading *process;
    int memory;
};

static bool fetch(struct stats_walk *walk, const void *theirs, void *ours, size_t size)
{
    int memory = container_of(walk, struct reader, walk)->memory;
    return pread(memory, ours, size, (off_t)theirs) == (ssize_t)size;
}

static bool store(struct stats_walk *walk, void *theirs, const void *ours, size_t size)
{
    int memory = container_of(walk, struct reader, walk)->memory;
    return pwrite(memory, ours, size, (off_t)theirs) == (ssize_t)size;
}

static void take(struct stats_walk *walk, const struct stats_record *record)
{
    struct process_reading *process = container_of(walk, struct reader, walk)->process;

    if (record->tag == TAG_PROCESS) {
        process->stats = record->process;
    } else if (record->tag == TAG_PRIVATE_BYTES) {
        process->private_bytes = record->private_bytes;
    } else if (record->tag == TAG_SOCKET) {
        *append(process->sockets, process->socket_count) =
            (struct socket_reading){.stats = record->socket, .first_group = process->group_count};
    } else if (record->tag == TAG_GROUP && process->socket_count) {
        *append(process->groups, process->group_count) = record->group.ip;
        process->sockets[process->socket_count - 1].group_count++;
    } else if (record->tag == TAG_THREAD) {
        *append(process->threads, process->thread_count) = record->thread;
    }
}

static enum access find_data(pid_t pid, uintptr_t *start, uintptr_t *end)
{
    FILE *maps = proc_open(pid, "maps");
    enum access result = ACCESS_PLAIN;
    char *line = NULL;
    size_t room = 0;

    if (!maps)
        return errno == EACCES || errno == EPERM ? ACCESS_DENIED : ACCESS_PLAIN;
    while (result == ACCESS_PLAIN && getline(&line, &room, maps) > 0) {
        char *rest;
        *start = strtoull(line, &rest, 16);
        *end = strtoull(rest + 1, &rest, 16);
        if (!strncmp(rest, " rw-p", 5) && strstr(rest, "/libshunt.so"))
            result = ACCESS_DONE;
    }
    free(line);
    fclose(maps);
    return result;
}

static bool find_root(struct reader *reader, uintptr_t start, size_t size)
{
    char *data = must(malloc(size));
    size_t magic_size = sizeof reader->walk.root->magic;
    const char *found = fetch(&reader->walk, (void *)start, data, size)
                            ? memmem(data, size, STATS_MAGIC, magic_size)
                            : NULL;

    reader->walk.root = found ? (void *)(start + (uintptr_t)(found - data)) : NULL;
    free(data);
    return reader->walk.root != NULL;
}

/* The process knows its thread by the id in its own pid namespace, which is the last of NSpid. */
static void wake(pid_t pid, pid_t inner_tid)
{
    char *path = format("/proc/%d/task", pid);
    DIR *tasks = opendir(path);

    for (struct dirent *task; tasks && (task = readdir(tasks));) {
        pid_t tid = atoi(task->d_name);
        if (tid > 0 && proc_status(tid, "NSpid:") == inner_tid)
            tgkill(pid, tid, RENDEZVOUS_SIGNAL);
    }
    if (tasks)
        closedir(tasks);
    free(path);
}

static enum access read_memory(struct reader *reader, enum stats_request request)
{
    pid_t pid = reader->process->pid;
    uintptr_t start, end;
    enum access result = find_data(pid, &start, &end);

    if (result != ACCESS_DONE)
        return result;
    char *path = format("/proc/%d/mem", pid);
    reader->memory = open(path, (request == STATS_READ ? O_RDONLY : O_RDWR) | O_CLOEXEC);
    free(path);
    if (reader->memory < 0)
        return errno == EACCES || errno == EPERM ? ACCESS_DENIED : ACCESS_PLAIN;

    if (!find_root(reader, start, min_u64(end - start, DATA_MOST)))
        result = ACCESS_PLAIN;
    else if (!stats_walk(&reader->walk, request))
        result = ACCESS_GARBLED;
    else if (request == STATS_OFF && reader->process->stats.wake_tid > 0)
        wake(pid, reader->process->stats.wake_tid);
    close(reader->memory);
    return result;
}

enum access access_process(struct process_reading *process, enum stats_request request)
{
    struct reader reader = {{NULL, fetch, store, take}, process, -1};

    return read_memory(&reader, request);
}
