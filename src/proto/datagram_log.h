/* The datagram log: one writer, and members that each read every record. Unicast has one member.
 *
 * Only the writer can write the log; a member writes nothing but its own cursor. An unread record
 * is never overwritten, so members read in place. When the slowest member has no room the writer
 * uses the kernel, which queues or drops as it always does.
 *
 * Members poll the header at their cursor, so the writer empties each header before it publishes
 * the record in front of it.
 *
 * A record cannot be taken back, so the writer says that one is coming, then looks for sleepers,
 * and only then publishes. A member marks itself asleep and then looks for what is coming, so at
 * least one of the two sees the other. The writer says it in one of two ways: by making the header
 * PENDING, or in the intent word, which spares a polled header a second journey between the cores
 * but which members read only on their way to sleep. */
#pragma once

#include "base/base.h"

#define LOG_SIZE (UINT32_C(512) * 1024)
#define LOG_MAX_PAYLOAD UINT32_C(65535)

/* Bounds a walk through records, which a peer could lead in a circle. */
#define LOG_RECORDS_MOST (LOG_SIZE / 16)

enum log_state {
    LOG_EMPTY,
    LOG_PENDING,
    LOG_READY,
    LOG_ENDED, /* nothing follows, ever; also what a member makes of a broken record */
};

enum log_flag {
    LOG_WRAP = 1,         /* the next record is at the log's start */
    LOG_AFTER_KERNEL = 2, /* older datagrams of this process may be in the member's socket */
    LOG_AFTER_PROBE = 4,  /* one of them was for this very log, so each member has heard it */
};

struct log_header {
    uint32_t state; /* enum log_state, and above its low byte the count of log_hint() */
    uint16_t size;
    uint16_t flags;
    uint64_t stamp; /* CLOCK_REALTIME, as the kernel stamps its own */
};

/* The line before the first record. */
struct log_preface {
    uint32_t intent;
    uint64_t kernel_sent_at; /* no later than the stamp of the last datagram that took the kernel */
};

/* One word, so that two processes which share a socket can take turns by CAS. */
union log_cursor {
    struct {
        uint32_t offset;
        uint32_t charge; /* of all records before it, modulo 2^32 */
    };
    uint64_t word;
};

static inline uint32_t log_span(uint32_t size)
{
    return sizeof(struct log_header) + ((size + 15) & ~UINT32_C(15));
}

/* About what the kernel counts against SO_RCVBUF for such a datagram. */
static inline uint32_t log_charge(uint32_t size)
{
    return size + 768;
}

/* Where records begin, a line after the preface. Busy logs advance in step, and would otherwise
 * fight for cache sets. */
static inline uint32_t log_start(uint32_t colour)
{
    return (1 + colour * 13 % 63) * CACHE_LINE;
}

static inline union log_cursor log_after(union log_cursor at, uint32_t start, uint32_t size,
                                         unsigned flags)
{
    return (union log_cursor){
        {flags & LOG_WRAP ? start : at.offset + log_span(size), at.charge + log_charge(size)}};
}

struct log_record {
    const char *data;
    uint64_t stamp;
    union log_cursor next;
    uint16_t size, flags;
    uint32_t hints; /* alone valid unless it is READY */
};

/* The one way to a log's bytes: neither the cursor nor the header is trusted. */
static inline enum log_state log_read(const char *log, uint32_t start, union log_cursor at,
                                      struct log_record *record)
{
    record->hints = 0;
    if (unlikely(at.offset > LOG_SIZE - sizeof(struct log_header) || at.offset % 16))
        return LOG_ENDED;
    const struct log_header *header = (const struct log_header *)(log + at.offset);
    uint32_t state = load_acquire(&header->state);
    if (state != LOG_READY) {
        record->hints = state >> 8;
        return (uint8_t)state == LOG_EMPTY ? LOG_EMPTY
               : state == LOG_PENDING      ? LOG_PENDING
                                           : LOG_ENDED;
    }

    record->size = load_relaxed(&header->size);
    if (unlikely(at.offset + log_span(record->size) > LOG_SIZE))
        return LOG_ENDED;
    record->flags = load_relaxed(&header->flags);
    record->stamp = load_relaxed(&header->stamp);
    record->data = (const char *)(header + 1);
    record->next = log_after(at, start, record->size, record->flags);
    return LOG_READY;
}

static inline bool log_start_is_valid(uint32_t start)
{
    return start >= CACHE_LINE && start < LOG_SIZE / 8 && start % CACHE_LINE == 0;
}

static inline struct log_preface *log_preface(const char *log, uint32_t start)
{
    return (struct log_preface *)(log + start - CACHE_LINE);
}

/* Read it before the header. */
static inline bool log_has_intent(const char *log, uint32_t start)
{
    return load_acquire(&log_preface(log, start)->intent);
}

struct log_writer {
    char *log;
    union log_cursor tail;
    uint32_t start;
    /* A lap ends once it holds as much as a member may, which keeps the memory in use small. */
    uint32_t lap_charge, lap_limit;
    /* What the members' cursors allowed when they were last read. */
    uint32_t free_end, charge_end;
    bool may_wrap;
    uint16_t hints;
};

/* `limit` is the smallest SO_RCVBUF among the members. */
void log_writer_init(struct log_writer *writer, char *log, uint32_t start, uint32_t limit);

/* To find new room within the first `usable` bytes, forget the bounds and then apply every member's
 * cursor. A false cursor can cost that member its datagrams or send everybody through the kernel,
 * nothing more. */
void log_forget_bounds(struct log_writer *writer, uint32_t usable);
void log_bound(struct log_writer *writer, union log_cursor member, uint32_t limit);

static inline struct log_header *log_header_at(const struct log_writer *writer, uint32_t offset)
{
    return (struct log_header *)(writer->log + offset);
}

/* A lap also ends before there is too little left for the largest record. */
static inline bool log_wraps(const struct log_writer *writer, uint32_t size)
{
    return writer->lap_charge >= writer->lap_limit ||
           writer->tail.offset + log_span(size) > LOG_SIZE - log_span(LOG_MAX_PAYLOAD) - 16;
}

/* Returns where to put the payload, or NULL if the bounds leave no room. */
static inline char *log_reserve(const struct log_writer *writer, uint32_t size)
{
    if ((int32_t)(writer->charge_end - writer->tail.charge) <= 0 ||
        writer->tail.offset + log_span(size) >= writer->free_end ||
        (log_wraps(writer, size) && !writer->may_wrap))
        return NULL;
    return (char *)(log_header_at(writer, writer->tail.offset) + 1);
}

static inline void log_intend(struct log_writer *writer, bool on)
{
    uint32_t *intent = &log_preface(writer->log, writer->start)->intent;

    if (on) {
        exchange(intent, true);
        fence_after_atomic();
    } else {
        store_release(intent, false);
    }
}

/* Completes the record but for its state, and returns its flags. */
static inline unsigned log_describe(struct log_writer *writer, uint32_t size, unsigned flags,
                                    uint64_t stamp)
{
    struct log_header *header = log_header_at(writer, writer->tail.offset);

    flags |= log_wraps(writer, size) ? LOG_WRAP : 0;
    uint32_t next = log_after(writer->tail, writer->start, size, flags).offset;
    store_relaxed(&log_header_at(writer, next)->state, LOG_EMPTY);
    header->size = (uint16_t)size;
    header->flags = (uint16_t)flags;
    header->stamp = stamp;
    return flags;
}

static inline void log_propose(struct log_writer *writer)
{
    exchange(&log_header_at(writer, writer->tail.offset)->state, LOG_PENDING);
    fence_after_atomic();
}

static inline void log_publish(struct log_writer *writer, uint32_t size, unsigned flags)
{
    store_release(&log_header_at(writer, writer->tail.offset)->state, LOG_READY);
    writer->tail = log_after(writer->tail, writer->start, size, flags);
    writer->lap_charge += log_charge(size);
    if (flags & LOG_WRAP) {
        writer->lap_charge = 0;
        writer->free_end = 0; /* the bounds were those of the lap before */
    }
}

static inline void log_withdraw(struct log_writer *writer)
{
    store_release(&log_header_at(writer, writer->tail.offset)->state, LOG_EMPTY);
}

/* Tells members that are polling to look in their sockets: a datagram has gone that way. */
static inline void log_hint(struct log_writer *writer)
{
    writer->hints = writer->hints % UINT16_MAX + 1;
    exchange(&log_header_at(writer, writer->tail.offset)->state, (uint32_t)writer->hints << 8);
    fence_after_atomic();
}

static inline void log_end(struct log_writer *writer)
{
    exchange(&log_header_at(writer, writer->tail.offset)->state, LOG_ENDED);
    fence_after_atomic();
}
