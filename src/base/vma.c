#include "base/vma.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* VMA_RX_POLL counts loops over an empty ring. One is taken to last 100 ns. */
#define LOOPS_PER_MICROSECOND 10
#define NO_END UINT64_MAX

/* Shunt has one budget where VMA has two, so the longer stands. */
static uint64_t longest_budget;

static bool convert_budget(struct text value, uint64_t per_microsecond, struct text *out)
{
    static char digits[24];
    uint64_t budget = NO_END;

    if (!text_is(value, "-1")) {
        if (!text_number(value, 1000000000, &budget))
            return false;
        budget = (budget + per_microsecond - 1) / per_microsecond;
    }
    if (budget >= longest_budget) {
        longest_budget = budget;
        snprintf(digits, sizeof digits, "%" PRIu64, budget);
        *out = text_of(budget == NO_END ? "forever" : digits);
    }
    return true;
}

static bool convert_loops(struct text value, struct text *out)
{
    return convert_budget(value, LOOPS_PER_MICROSECOND, out);
}

static bool convert_microseconds(struct text value, struct text *out)
{
    return convert_budget(value, 1, out);
}

static bool convert_spec(struct text value, struct text *out)
{
    if (text_find(value, "latency 15 ultra-latency 10 multi_ring_latency") < 0)
        return text_find(value,
                         "none 0 29west 29 wombat_fh 554 mcd 623 mcd-irq 624 rti 784 7750") >= 0;
    *out = text_of("forever");
    return true;
}

static bool convert_level(struct text value, struct text *out)
{
    static const char ours[][6] = {"off", "error", "error", "warn", "info", "info", "debug"};
    int level = text_find(value, "none panic error warn info details debug fine finer all");

    if (level < 0)
        level = text_find(value, "-1 0 1 2 3 4 5 6 7 8");
    if (level < 0 && text_is(value, "warning"))
        level = 3;
    if (level >= 0)
        *out = text_of(ours[min_u64((uint64_t)level, COUNT_OF(ours) - 1)]);
    return level >= 0;
}

static bool convert_offloaded(struct text value, struct text *out)
{
    *out = text_of(text_is(value, "0") ? "on" : "off");
    return text_find(value, "0 1") >= 0;
}

/* Where two rows give one setting, the later wins. */
const struct vma_row vma_table[] = {
    {"SPEC", "spin", "the latency specs spin forever; all else that a spec sets is left alone",
     "latency, ultra-latency, multi_ring_latency or another of VMA's specs", convert_spec},
    {"RX_POLL", "spin", "ten loops count as a microsecond, and -1 is forever",
     "-1, or 0 to 1000000000 loops", convert_loops},
    {"SELECT_POLL", "spin", "microseconds, and -1 is forever; the longer of the two budgets stands",
     "-1, or 0 to 1000000000 microseconds", convert_microseconds},
    {"TRACELEVEL", "log-level", "the nearest level",
     "none, panic, error, warn, info, details, debug, fine, finer, all or -1 to 8", convert_level},
    {"LOG_FILE", "log-file", "the same", NULL, NULL},
    {"OFFLOADED_SOCKETS", "opt-in", "0 switches it on", "0 or 1", convert_offloaded},
    {"APPLICATION_ID", "application-id", "the same", NULL, NULL},
    {"INTERNAL_THREAD_AFFINITY", "thread-cpus", "the same", NULL, NULL},
    {.names = "RING_ALLOCATION_LOGIC_RX RING_ALLOCATION_LOGIC_TX RING_MIGRATION_RATIO_RX "
              "RING_MIGRATION_RATIO_TX RING_LIMIT_PER_INTERFACE RING_DEV_MEM_TX",
     .note = "rings are made for the flows that turn hot, and any thread may use them"},
    {.names = "RX_BUFS TX_BUFS RX_WRE TX_WRE RX_WRE_BATCHING TX_WRE_BATCHING TX_MAX_INLINE "
              "TX_SEGS_TCP RX_BYTES_MIN MEM_ALLOC_TYPE",
     .note = "there is no pool to size: SO_SNDBUF and SO_RCVBUF bound each socket's queue"},
    {.names = "RX_POLL_INIT RX_POLL_YIELD RX_POLL_ON_TX_TCP RX_UDP_POLL_OS_RATIO "
              "SELECT_POLL_OS_RATIO SELECT_POLL_OS_FORCE SELECT_SKIP_OS CQ_POLL_BATCH_MAX",
     .note = "one spin serves every wait, and it never stops checking the kernel's descriptors"},
    {.names = "CQ_MODERATION_ENABLE CQ_MODERATION_COUNT CQ_MODERATION_PERIOD_USEC "
              "CQ_AIM_INTERVAL_MSEC CQ_AIM_MAX_COUNT CQ_AIM_MAX_PERIOD_USEC "
              "CQ_AIM_INTERRUPTS_RATE_PER_SEC CQ_KEEP_QP_FULL GRO_STREAMS_MAX",
     .note = "interrupts and coalescing stay the driver's: use ethtool"},
    {.names = "PROGRESS_ENGINE_INTERVAL PROGRESS_ENGINE_WCE_MAX TIMER_RESOLUTION_MSEC "
              "TCP_TIMER_RESOLUTION_MSEC",
     .note = "Shunt's timers need no tuning, and stop when the program is idle"},
    {.names = "TCP_NODELAY TCP_QUICKACK TCP_CC_ALGO TCP_TIMESTAMP_OPTION MTU MSS TX_MC_LOOPBACK "
              "TX_NONBLOCKED_EAGAINS AVOID_SYS_CALLS_ON_TCP_FD",
     .note = "every socket is the kernel's own, and follows its options, routes and sysctls"},
    {.names = "THREAD_MODE FORK", .note = "threads and fork are always safe"},
    {.names = "EXCEPTION_HANDLING",
     .note = "a call that a fast path cannot serve goes to the kernel"},
    {.names = "HANDLE_SIGINTR HANDLE_SIGSEGV", .note = "signals stay the program's own"},
    {.names = "STATS_FILE STATS_SHMEM_DIR STATS_FD_NUM",
     .note = "shunt stat reads every socket from the live process, and needs no file"},
    {.names = "LOG_DETAILS LOG_COLORS", .note = "log lines are plain, and carry the pid"},
    {0},
};

bool vma_read(struct setting_choice *given)
{
    static char origins[COUNT_OF(vma_table)][32];

    longest_budget = 0;
    for (const struct vma_row *row = vma_table; row->setting; row++) {
        char *name = origins[row - vma_table];
        snprintf(name, sizeof origins[0], VMA_PREFIX "%s", row->names);
        const char *found = getenv(name);
        struct text value = text_trim(text_of(found ? found : "")), ours = {0};
        const struct setting *setting = setting_named(row->setting);
        struct setting_choice *choice = &given[setting - setting_table];

        if (!value.size || choice->origin == setting->variable)
            continue;
        if (row->convert && !row->convert(value, &ours))
            return settings_refuse(name, value, row->valid);
        if (!row->convert || ours.size)
            *choice = (struct setting_choice){row->convert ? ours : value, name};
    }
    return true;
}
