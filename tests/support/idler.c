#include "support/idler.h"

#include <sys/resource.h>

static void *read_stream(void *argument)
{
    struct idler *idler = argument;
    struct rusage before, after;
    uint64_t began = clock_read(CLOCK_THREAD_CPUTIME_ID);
    char byte;

    OK(getrusage(RUSAGE_THREAD, &before));
    for (int message = 0; message < idler->messages; message++)
        CHECK_EQ(read(idler->fd, &byte, 1), 1);
    OK(getrusage(RUSAGE_THREAD, &after));
    idler->wakeups = after.ru_nvcsw - before.ru_nvcsw;
    idler->cpu_ns = clock_read(CLOCK_THREAD_CPUTIME_ID) - began;
    return NULL;
}

void idler_start(struct idler *idler, int fd, int messages)
{
    *idler = (struct idler){.fd = fd, .messages = messages};
    CHECK_EQ(pthread_create(&idler->thread, NULL, read_stream, idler), 0);
}

void idler_finish(struct idler *idler, unsigned datagrams_beside)
{
    CHECK_EQ(pthread_join(idler->thread, NULL), 0);
    printf("beside %u datagrams the idle thread woke %ld times, for %.2f ms of CPU\n",
           datagrams_beside, idler->wakeups, (double)idler->cpu_ns / MILLISECOND);
    fflush(stdout);
    CHECK_LE(idler->wakeups, 2 * idler->messages + 10); /* it may also meet a lock that is held */
    CHECK_LE(idler->cpu_ns, 50 * MILLISECOND);
}
