#include "proc/audit.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <sys/auxv.h>
#include <sys/mman.h>

#include "base/sys.h"
#include "proc/audit_scan.h"
#include "proc/objects.h"
#include "proc/process.h"
#include "proc/service.h"

/* dlopen's hook ends in a tail call, so it cannot say when the load is over. The audit waits until
 * the thread is seen elsewhere or this long has passed, and the loader is idle. A load that is
 * slower still, or one that libc makes for itself, shows at the next tick or symbol lookup. */
#define LOAD_TIME (100 * MILLISECOND)

/* A program that keeps loading and unloading gives the audit at most this part of a core. */
#define DUTY 20

/* The verdict and stats.audited change as one word, so that a load during a run spoils the run. */
#define STATE(verdict, audited) ((uint32_t)(verdict) | (uint32_t)(audited) << 16)

static uint64_t load_began, load_over, rest_until;
static pthread_t loader; /* 0 if several threads may be loading */
static bool unloaded;

/* The last object searched, as it was then. The loader only ever appends to its list. */
static struct progress {
    uintptr_t place;
    struct link_map map;
} last;

/* A server that forks for each connection never has a hot socket itself. So that its children need
 * not each search the same code, the first to find it clean says so in a page that they share. */
static struct family {
    uint64_t vouched; /* 1 + the `load_began` of those whom `last` holds for */
    struct progress last;
} *family;
static uint64_t load_before_fork;

/* This may run before a sanitizer's string functions can. */
static void set_cause(const char *first, const char *second)
{
    char *to = stats.verdict_cause, *end = to + sizeof stats.verdict_cause - 1;

    while (*first && to < end)
        *to++ = *first++;
    while (*second && to < end)
        *to++ = *second++;
    *to = '\0';
}

static void worsen(enum verdict verdict, const char *cause, const char *rest)
{
    for (uint32_t old; (uint16_t)(old = load_acquire(&stats.audit_state)) < verdict;) {
        set_cause(cause, rest);
        if (compare_swap(&stats.audit_state, old, STATE(verdict, old >> 16)))
            service_await_thaw();
    }
}

static void renew(void)
{
    uint32_t old;

    do
        old = load_acquire(&stats.audit_state);
    while (!compare_swap(&stats.audit_state, old,
                         (uint16_t)old == VERDICT_CLEAN ? VERDICT_PENDING : (uint16_t)old));
    if (old >> 16)
        service_wake();
}

static bool is_same_object(const struct link_map *a, const struct link_map *b)
{
    return a->l_addr == b->l_addr && a->l_ld == b->l_ld && a->l_name == b->l_name;
}

static bool has_new_objects(void)
{
    struct link_map now;
    return !memory_copy(&now, last.place, sizeof now) || !is_same_object(&now, &last.map) ||
           now.l_next;
}

void audit_note_calls(const char *cause)
{
    worsen(VERDICT_HAS_CALLS, cause, "");
}

void audit_note_protection(int protection)
{
    if (protection & PROT_EXEC)
        worsen(VERDICT_UNKNOWN, "the program makes code as it runs", "");
}

static bool is_traffic_function(const char *name)
{
    static const char prefixes[][8] = {"read",  "write", "send",   "recv",    "pread",  "pwrite",
                                       "poll",  "ppoll", "select", "pselect", "epoll_", "splice",
                                       "ioctl", "aio_",  "lio_",   "syscall"};

    while (*name == '_')
        name++;
    for (size_t i = 0; i < COUNT_OF(prefixes); i++)
        for (size_t same = 0; name[same] == prefixes[i][same];)
            if (!prefixes[i][++same])
                return true;
    return false;
}

void audit_note_lookup(void *handle, const char *name, bool versioned, const void *caller)
{
    if (handle != RTLD_NEXT)
        audit_note_not_loading();
    if (handle != RTLD_NEXT && audit_verdict() == VERDICT_CLEAN && !process.sandboxed &&
        has_new_objects())
        renew();

    /* The hooks have no versions, so a lookup by version passes them by. */
    if (!object_is_hook(name) ||
        (!versioned && (handle == RTLD_DEFAULT || handle == _r_debug.r_map ||
                        (handle == RTLD_NEXT && object_precedes_library(caller)))))
        return;
    worsen(is_traffic_function(name) ? VERDICT_HAS_CALLS : VERDICT_UNKNOWN,
           "the program looked up libc's own ", name);
}

void audit_note_load(void)
{
    uint64_t now = clock_now();
    bool alone =
        exchange(&load_over, now + LOAD_TIME) <= now || load_acquire(&loader) == pthread_self();

    store_release(&loader, alone ? pthread_self() : 0);
    store_release(&load_began, now);
    renew();
}

void audit_note_not_loading(void)
{
    uint64_t over = load_acquire(&load_over);

    if (load_acquire(&loader) == pthread_self() && compare_swap(&load_over, over, 0))
        compare_swap(&loader, pthread_self(), 0);
}

void audit_note_unload(void)
{
    store_release(&unloaded, true);
    audit_note_load();
}

/* The name's page may be the last one mapped. */
static void copy_name(char *name, size_t room, uintptr_t from)
{
    memset(name, 0, room);
    size_t first = min_u64(room - 1, 4096 - from % 4096);
    if (memory_copy(name, from, first) && strlen(name) == first)
        memory_copy(name + first, from + first, room - 1 - first);
}

static void audit_object(const struct link_map *map)
{
    char path[PATH_MAX], cause[sizeof stats.verdict_cause];

    copy_name(path, sizeof path, (uintptr_t)map->l_name);
    const char *name = strrchr(path, '/') ? strrchr(path, '/') + 1 : path;
    if (map->l_ld == _DYNAMIC || !strcmp(name, "libc.so.6") ||
        (map->l_addr &&
         (map->l_addr == _r_debug.r_ldbase || map->l_addr == getauxval(AT_SYSINFO_EHDR))))
        return;

    struct finding finding = scan_object(map);
    if (finding.verdict == VERDICT_CLEAN)
        return;
    snprintf(cause, sizeof cause, "%.64s %s (at %#lx)", *name ? name : "the program", finding.what,
             finding.place);
    worsen(finding.verdict, cause, "");
}

static bool audit_new_objects(void)
{
    struct link_map map;
    uintptr_t place = (uintptr_t)_r_debug.r_map;
    bool resumable = !exchange(&unloaded, false);
    uint64_t load = load_acquire(&load_began);

    if (family && load_acquire(&family->vouched) == 1 + load) {
        last = family->last;
        full_fence();
        resumable = load_relaxed(&family->vouched) == 1 + load;
    }
    if (resumable && memory_copy(&map, last.place, sizeof map) && is_same_object(&map, &last.map))
        place = (uintptr_t)map.l_next;
    for (; place && audit_verdict() != VERDICT_HAS_CALLS; place = (uintptr_t)map.l_next) {
        if (!memory_copy(&map, place, sizeof map))
            return false;
        audit_object(&map);
        last = (struct progress){place, map};
    }
    if (family && load == load_before_fork && audit_verdict() == VERDICT_PENDING &&
        load_relaxed(&family->vouched) != 1 + load) {
        store_fenced(&family->vouched, 0);
        family->last = last;
        store_release(&family->vouched, 1 + load);
    }
    return true;
}

void audit_run(void)
{
    if (audit_verdict() == VERDICT_CLEAN && !has_new_objects())
        return;
    renew();
    for (uint64_t end = clock_now() + LOAD_TIME;
         clock_now() < min_u64(end, load_acquire(&load_over));)
        sys_sleep(2 * MILLISECOND);

    fetch_or(&stats.audit_state, STATE(0, true));
    uint64_t began = clock_now();
    if (began < load_acquire(&load_over) || load_acquire(&_r_debug.r_state) != RT_CONSISTENT) {
        fetch_and(&stats.audit_state, ~STATE(0, true));
        return;
    }
    if (!audit_new_objects())
        worsen(VERDICT_UNKNOWN, "the program's code cannot be read", "");
    compare_swap(&stats.audit_state, STATE(VERDICT_PENDING, true), STATE(VERDICT_CLEAN, true));
    uint64_t now = clock_now();
    rest_until = now + (now - began) * DUTY;
}

void audit_before_fork(void)
{
    load_before_fork = load_acquire(&load_began);
    if (family || audit_verdict() != VERDICT_PENDING || process.sandboxed)
        return;

    long page =
        sys(mmap, NULL, sizeof *family, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    store_release(&family, page < 0 ? NULL : (struct family *)page);
}

void audit_hurry(void)
{
    store_relaxed(&rest_until, 0);
}

bool audit_wanted(void)
{
    if (audit_verdict() == VERDICT_CLEAN && has_new_objects())
        renew();

    uint32_t state = load_acquire(&stats.audit_state);
    return (uint16_t)state != VERDICT_HAS_CALLS && clock_now() >= rest_until &&
           ((uint16_t)state == VERDICT_PENDING || !(state >> 16));
}
