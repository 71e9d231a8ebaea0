/* Walks a process's statistics, from inside or from outside. Outside, all of it is untrusted. */
#pragma once

#include "control/stats.h"

/* Far more than a process can have descriptors for. */
#define STATS_RECORDS_MOST (1 << 22)

enum stats_tag {
    TAG_PROCESS,
    TAG_PRIVATE_BYTES,
    TAG_SOCKET,
    TAG_GROUP, /* of the socket before it */
    TAG_THREAD,
};

struct stats_record {
    uint32_t tag; /* enum stats_tag */
    union {
        struct stats_process process;
        uint64_t private_bytes;
        struct stats_socket socket;
        struct stats_group group;
        struct stats_thread thread;
    };
};

struct stats_walk {
    struct stats_process *root; /* in the process that is walked, like every `theirs` */
    bool (*fetch)(struct stats_walk *walk, const void *theirs, void *ours, size_t size);
    bool (*store)(struct stats_walk *walk, void *theirs, const void *ours, size_t size);
    void (*take)(struct stats_walk *walk, const struct stats_record *record);
};

enum stats_request {
    STATS_READ,
    STATS_ZERO,
    STATS_OFF,
    STATS_ON,
};

/* Carries out the request, and shows take() each record as it then is. Returns false if they cannot
 * be read, are of another version, or make no sense. */
bool stats_walk(struct stats_walk *walk, enum stats_request request);

/* Where a process answers those who may not read its memory: see proc/answer.h. */
#define STATS_NAME_ROOM 32
const char *stats_listener_name(char name[STATS_NAME_ROOM], int pid);

/* Each record begins, from `from`, with this many counters that only grow. */
struct counter_span {
    size_t from, count;
};

struct counter_span stats_counters(enum stats_tag tag);
