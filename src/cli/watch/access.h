/* Reaching the statistics of one process. */
#pragma once

#include "cli/watch/survey.h"

enum access {
    ACCESS_DONE,
    ACCESS_PLAIN, /* it does not have the library, or has ended */
    ACCESS_DENIED,
    ACCESS_SILENT, /* it has the library, but its memory is closed and it does not answer */
    ACCESS_GARBLED,
};

/* Fills in the records of process->pid, as they came. */
enum access access_process(struct process_reading *process, enum stats_request request);
