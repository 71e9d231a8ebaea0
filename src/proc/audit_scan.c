#include "proc/audit_scan.h"

#include "base/pool.h"
#include "base/sys.h"
#include "proc/audit_code.h"
#include "proc/objects.h"

#define CHUNK ((size_t)64 * 1024)
#define FUNCTION_MOST ((size_t)256 * 1024)
#define SEGMENTS_MOST 64

/* How much is decoded on each side where a function's bounds are unknown. */
#define SURROUNDINGS 1024

/* Version 1, with the encodings that every linker uses: a sorted table of 32-bit offsets. */
#define FRAME_INDEX_FORMAT 0x3b031b01

#if defined(__x86_64__)
#define MACHINE (&machine_x86_64)
#define OLD_WAITS SYS_poll, SYS_select, SYS_epoll_wait,
#define OLD_HARMLESS SYS_arch_prctl, SYS_time, SYS_open, SYS_stat, SYS_readlink, SYS_access,
#else
#define MACHINE (&machine_aarch64)
#define OLD_WAITS
#define OLD_HARMLESS
#endif

static const short traffic_calls[] = {
    SYS_read,      SYS_write,          SYS_readv,          SYS_writev,  SYS_preadv2,
    SYS_pwritev2,  SYS_recvfrom,       SYS_sendto,         SYS_recvmsg, SYS_sendmsg,
    SYS_recvmmsg,  SYS_sendmmsg,       SYS_sendfile,       SYS_splice,  SYS_ioctl,
    SYS_io_submit, SYS_io_uring_setup, SYS_io_uring_enter, SYS_ppoll,   SYS_pselect6,
    SYS_epoll_ctl, SYS_epoll_pwait,    SYS_epoll_pwait2,   OLD_WAITS};

/* These leave sockets, open descriptors, handlers, identity and executable memory as they are. */
static const short harmless_calls[] = {SYS_futex,
                                       SYS_gettid,
                                       SYS_getpid,
                                       SYS_getppid,
                                       SYS_getuid,
                                       SYS_geteuid,
                                       SYS_getgid,
                                       SYS_getegid,
                                       SYS_getcpu,
                                       SYS_getrandom,
                                       SYS_getrusage,
                                       SYS_uname,
                                       SYS_clock_gettime,
                                       SYS_clock_getres,
                                       SYS_gettimeofday,
                                       SYS_nanosleep,
                                       SYS_clock_nanosleep,
                                       SYS_sched_yield,
                                       SYS_sched_getaffinity,
                                       SYS_sched_setaffinity,
                                       SYS_membarrier,
                                       SYS_rseq,
                                       SYS_set_tid_address,
                                       SYS_get_robust_list,
                                       SYS_brk,
                                       SYS_munmap,
                                       SYS_madvise,
                                       SYS_mincore,
                                       SYS_mbind,
                                       SYS_get_mempolicy,
                                       SYS_set_mempolicy,
                                       SYS_move_pages,
                                       SYS_rt_sigreturn,
                                       SYS_rt_sigprocmask,
                                       SYS_sigaltstack,
                                       SYS_kill,
                                       SYS_tgkill,
                                       SYS_exit_group,
                                       SYS_openat,
                                       SYS_fstat,
                                       SYS_newfstatat,
                                       SYS_lseek,
                                       SYS_pread64,
                                       SYS_pwrite64,
                                       SYS_perf_event_open,
                                       OLD_HARMLESS};

struct range {
    uintptr_t start, end;
};

struct scan {
    uintptr_t base, frame_index, place;
    struct finding worst;
    alignas(16) uint8_t chunk[CHUNK + INSTRUCTION_MOST];
    uint8_t function[FUNCTION_MOST + INSTRUCTION_MOST];
    ElfW(Phdr) segments[SEGMENTS_MOST];
};

static bool is_listed(long number, const short *list, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (list[i] == number)
            return true;
    return false;
}

static void note(struct scan *scan, enum verdict verdict, const char *what)
{
    if (verdict > scan->worst.verdict)
        scan->worst = (struct finding){verdict, what, scan->place - scan->base};
}

static void note_call(long number, void *scan)
{
    if (number == NUMBER_UNPROVEN)
        note(scan, VERDICT_HAS_CALLS, "can make any system call itself");
    else if (is_listed(number, traffic_calls, COUNT_OF(traffic_calls)))
        note(scan, VERDICT_HAS_CALLS, "reads, writes or waits by its own system call");
    else if (!is_listed(number, harmless_calls, COUNT_OF(harmless_calls)))
        note(scan, VERDICT_UNKNOWN, "makes a system call itself that may concern a socket");
}

static bool copy(struct scan *scan, void *to, uintptr_t from, size_t size)
{
    bool copied = memory_copy(to, from, size);

    if (!copied)
        note(scan, VERDICT_UNKNOWN, "cannot be read");
    return copied;
}

/* Finds the function that holds the place, by the unwinder's tables. If there is none, it only
 * narrows `around` to the gap between two. */
static bool find_function(struct scan *scan, struct range *around)
{
    uint32_t head[3] = {0};
    struct {
        int32_t start, description;
    } entry, before = {0};

    if (scan->frame_index)
        copy(scan, head, scan->frame_index, sizeof head);
    for (uint32_t low = 0, high = head[0] == FRAME_INDEX_FORMAT ? head[2] : 0; low < high;) {
        uint32_t middle = (low + high) / 2;
        if (!copy(scan, &entry, scan->frame_index + sizeof head + middle * sizeof entry,
                  sizeof entry))
            break;
        if (scan->frame_index + entry.start <= scan->place) {
            before = entry;
            low = middle + 1;
        } else {
            around->end = min_u64(around->end, scan->frame_index + entry.start);
            high = middle;
        }
    }

    struct {
        uint32_t length, common;
        int32_t start;
        uint32_t size;
    } description;
    uintptr_t at = scan->frame_index + before.description, start = scan->frame_index + before.start;
    if (before.description && copy(scan, &description, at, sizeof description) &&
        at + 8 + description.start == start) {
        if (scan->place - start < description.size && description.size <= FUNCTION_MOST) {
            *around = (struct range){start, start + description.size};
            return true;
        }
        if (scan->place - start >= description.size)
            around->start = max_u64(around->start, start + description.size);
    }
    return false;
}

static void scan_match(struct scan *scan, struct range segment)
{
    struct range around = {scan->place - min_u64(scan->place - segment.start, SURROUNDINGS),
                           min_u64(segment.end, scan->place + SURROUNDINGS)};
    bool found = find_function(scan, &around);
    struct match match = {scan->function, around.end - around.start, scan->place - around.start,
                          found};

    memset(scan->function + match.size, 0, INSTRUCTION_MOST);
    if (copy(scan, scan->function, around.start, match.size))
        code_trace_call(MACHINE, match, note_call, scan);
}

static void scan_segment(struct scan *scan, struct range segment)
{
    for (uintptr_t at = segment.start; at < segment.end; at += CHUNK) {
        size_t size = min_u64(segment.end - at, CHUNK + INSTRUCTION_MOST);
        const uint8_t *end = scan->chunk + min_u64(size, CHUNK);

        scan->place = at;
        memset(scan->chunk + size, 0, sizeof scan->chunk - size);
        if (scan->worst.verdict == VERDICT_HAS_CALLS || !copy(scan, scan->chunk, at, size))
            return;
        for (const uint8_t *match = scan->chunk; (match = MACHINE->find(match, end)); match++) {
            scan->place = at + (uintptr_t)(match - scan->chunk);
            scan_match(scan, segment);
        }
    }
}

static void scan_segments(struct scan *scan, size_t count)
{
    for (const ElfW(Phdr) *segment = scan->segments; segment < scan->segments + count; segment++)
        if (segment->p_type == PT_GNU_EH_FRAME)
            scan->frame_index = scan->base + segment->p_vaddr;
    for (const ElfW(Phdr) *segment = scan->segments; segment < scan->segments + count; segment++) {
        uintptr_t start = scan->base + segment->p_vaddr;

        if (segment->p_type != PT_LOAD || !(segment->p_flags & PF_X))
            continue;
        scan->place = start;
        if (segment->p_flags & PF_W)
            note(scan, VERDICT_UNKNOWN, "has writable code");
        scan_segment(scan, (struct range){start, start + segment->p_filesz});
    }
}

struct finding scan_object(const struct link_map *map)
{
    struct finding finding = {VERDICT_UNKNOWN, "cannot be read", 0};
    struct object_headers headers = object_headers(map);
    struct scan *scan = pages_get(sizeof *scan);

    if (!scan)
        return finding;
    if (headers.count && headers.count <= SEGMENTS_MOST &&
        memory_copy(scan->segments, headers.at, headers.count * sizeof *scan->segments)) {
        scan->base = map->l_addr;
        scan->worst.verdict = VERDICT_CLEAN;
        scan_segments(scan, headers.count);
        finding = scan->worst;
    }
    pages_put(scan, sizeof *scan);
    return finding;
}
