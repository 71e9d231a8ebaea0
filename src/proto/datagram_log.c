#include "proto/datagram_log.h"

/* Keeps every difference of two charges well inside an int32_t. */
#define LIMIT_MOST (UINT32_C(1) << 30)

/* Keeps the writer of a full log off the lines that its members are reading. */
#define LAP_SLACK (8 * log_charge(64))

void log_writer_init(struct log_writer *writer, char *log, uint32_t start, uint32_t limit)
{
    *writer = (struct log_writer){
        .log = log,
        .tail.offset = start,
        .start = start,
        .lap_limit = (uint32_t)min_u64(limit, LIMIT_MOST) + LAP_SLACK,
    };
}

void log_forget_bounds(struct log_writer *writer, uint32_t usable)
{
    writer->free_end = usable & ~UINT32_C(15);
    writer->charge_end = writer->tail.charge + LIMIT_MOST;
    writer->may_wrap = true;
}

void log_bound(struct log_writer *writer, union log_cursor member, uint32_t limit)
{
    uint32_t backlog = writer->tail.charge - member.charge;
    uint32_t room = backlog < limit ? limit - backlog : 0;

    if (room < writer->charge_end - writer->tail.charge)
        writer->charge_end = writer->tail.charge + room;
    if (member.offset > writer->tail.offset) { /* it is still on the lap before */
        writer->free_end = (uint32_t)min_u64(writer->free_end, member.offset);
        writer->may_wrap = false;
    } else if (member.offset == writer->start) {
        writer->may_wrap = false;
    }
}
