/* select() is poll() in another form. */
#include <alloca.h>

#include "base/real.h"
#include "base/sys.h"
#include "wait/poll.h"

#define ENTRIES_ON_STACK 1024
#define WORD_BITS 64

/* For the reading, writing and exception sets: what to ask for, and what counts. */
static const short asked[3] = {POLLIN, POLLOUT, POLLPRI};
static const short counted[3] = {POLLIN | POLLHUP | POLLERR, POLLOUT | POLLERR, POLLPRI};

static uint64_t *word_of(fd_set *set, int fd)
{
    return (uint64_t *)set + fd / WORD_BITS;
}

/* The descriptors from `fd` on, to the end of its word, that are in any set. */
static uint64_t wanted_from(int count, fd_set *sets[3], int fd)
{
    uint64_t bits = 0;

    for (int i = 0; i < 3; i++)
        bits |= sets[i] ? *word_of(sets[i], fd) : 0;
    return count - fd < WORD_BITS ? bits & ((UINT64_C(1) << (count - fd)) - 1) : bits;
}

static long select_kernel(int count, fd_set *sets[3], uint64_t timeout, const sigset_t *mask)
{
    struct timespec time = clock_to_timespec(timeout);

    return sys_from_libc(
        real(pselect)(count, sets[0], sets[1], sets[2], timeout == FOREVER ? NULL : &time, mask));
}

/* Returns the number of bits that the entries would set, or -EBADF. */
static long count_bits(struct pollfd *entries, size_t size)
{
    long bits = 0;

    for (struct pollfd *entry = entries; entry < entries + size; entry++) {
        long before = bits;
        if (entry->revents & POLLNVAL)
            return -EBADF;
        for (int i = 0; entry->revents && i < 3; i++)
            bits += (entry->events & asked[i]) && (entry->revents & counted[i]);
        /* A hang-up that select() ignores would end every further poll() at once. */
        if (entry->revents && bits == before)
            entry->fd = -1;
    }
    return bits;
}

static long poll_entries(struct pollfd *entries, size_t size, uint64_t *timeout,
                         const sigset_t *mask)
{
    for (;;) {
        long result = wait_poll(entries, size, timeout, mask);
        if (result <= 0 || (result = count_bits(entries, size)))
            return result;
    }
}

static void store_bits(int count, fd_set *sets[3], const struct pollfd *entries, size_t size)
{
    for (int i = 0; i < 3; i++) {
        if (!sets[i])
            continue;
        memset(sets[i], 0, ((size_t)count + WORD_BITS - 1) / WORD_BITS * sizeof(uint64_t));
        for (const struct pollfd *entry = entries; entry < entries + size; entry++)
            if ((entry->events & asked[i]) && (entry->revents & counted[i]))
                *word_of(sets[i], entry->fd) |= UINT64_C(1) << entry->fd % WORD_BITS;
    }
}

/* Whether the kernel's table has a place for `fd`, a multiple of 64. Beyond its table select()
 * neither reads nor writes a bit. */
static bool table_reaches(int fd)
{
    size_t size = (size_t)fd / 8 + sizeof(uint64_t);
    bool on_stack = size <= ENTRIES_ON_STACK * sizeof(struct pollfd);
    fd_set *probe = on_stack ? memset(alloca(size), 0, size) : pages_get(size);
    if (!probe)
        return false;

    *word_of(probe, fd) = 1;
    bool reaches = sys(pselect6, fd + 1, NULL, NULL, probe, &(struct timespec){0}, NULL) != 0 ||
                   !*word_of(probe, fd);
    if (!on_stack)
        pages_put(probe, size);
    return reaches;
}

long wait_select(int count, fd_set *sets[3], uint64_t *timeout, const sigset_t *mask)
{
    size_t size = 0;
    bool ours = false;

    /* Programs pass their descriptor limit as the count, and the kernel reads no further than its
     * table goes. */
    int known =
        (int)max_u64(FD_SETSIZE, (uint64_t)(table_end + WORD_BITS - 1) / WORD_BITS * WORD_BITS);
    for (int base = 0; base < count && base < known; base += WORD_BITS)
        for (uint64_t bits = wanted_from(count, sets, base); bits; bits &= bits - 1, size++) {
            int fd = base + __builtin_ctzll(bits);
            ours |= table_get(fd) && (!sock_find(fd) || sock_find(fd)->promoted);
        }
    if (!ours) {
        uint64_t start = timeout_start(*timeout);
        return timeout_spend(timeout, start, select_kernel(count, sets, *timeout, mask));
    }
    /* The table's size is a power of two. */
    while (known < count && table_reaches(known))
        for (long end = 2L << (31 - __builtin_clz(known)); known < end && known < count;
             known += WORD_BITS)
            size += (size_t)__builtin_popcountll(wanted_from(count, sets, known));
    count = count < known ? count : known;

    size_t bytes = size * sizeof(struct pollfd);
    struct pollfd *entries = size <= ENTRIES_ON_STACK ? alloca(bytes) : pages_get(bytes),
                  *entry = entries;
    if (!entries)
        return -ENOMEM;
    for (int base = 0; base < count; base += WORD_BITS)
        for (uint64_t bits = wanted_from(count, sets, base); bits && entry < entries + size;
             bits &= bits - 1, entry++) {
            *entry = (struct pollfd){.fd = base + __builtin_ctzll(bits)};
            for (int i = 0; i < 3; i++)
                if (sets[i] && (*word_of(sets[i], base) & bits & -bits))
                    entry->events |= asked[i];
        }

    long result = poll_entries(entries, (size_t)(entry - entries), timeout, mask);
    if (result >= 0)
        store_bits(count, sets, entries, (size_t)(entry - entries));
    if (size > ENTRIES_ON_STACK)
        pages_put(entries, bytes);
    return result;
}
