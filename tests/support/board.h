/* What the runner and all the processes of one case share. It is mapped memory, so it survives a
 * case that closes every descriptor, and using it is no socket call. */
#pragma once

#include "support/test.h"

enum outcome {
    OUTCOME_OPEN,
    OUTCOME_FAILED,
    OUTCOME_SKIPPED,
};

struct board_end {
    uint32_t meetings;
    long told[2]; /* by the parity of the meeting, since this end may be one ahead */
    int status;   /* what reap() is to return for it */
    bool gone;
};

struct board {
    uint32_t outcome; /* enum outcome; the first to set it writes the message */
    char message[1024];
    char note[128];
    struct board_end ends[2];
};

extern struct board *board;

/* Starts both ends of a case as `PROGRAM --end SIDE BOARD_FD NAME`, and waits for them. */
void ends_supervise(const char *name, int board_fd);
void ends_become(const char *side);
/* "client: " or "server: " in an end, otherwise empty. */
const char *ends_label(void);
