/* Programs that must pass the audit, and programs that must fail it and still get right results. */
#include "control/stats.h"
#include "support/net.h"
#include "support/path.h"

#include <aio.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <liburing.h>
#include <link.h>
#include <sys/mman.h>

#define PIECE 100

typedef long transfer(int fd, void *buffer, size_t size);

static int find_stats(struct dl_phdr_info *object, size_t size, void *found)
{
    (void)size;
    for (int i = 0; strstr(object->dlpi_name, "libshunt.so") && i < object->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &object->dlpi_phdr[i];
        if (segment->p_type == PT_LOAD && (segment->p_flags & PF_W) && !*(void **)found)
            *(void **)found = memmem((char *)object->dlpi_addr + segment->p_vaddr, segment->p_memsz,
                                     STATS_MAGIC, strlen(STATS_MAGIC));
    }
    return 0;
}

static const struct stats_process *own_stats(void)
{
    const struct stats_process *found = NULL;

    dl_iterate_phdr(find_stats, &found);
    CHECK(found);
    return found;
}

static void check_not_clean(void)
{
    CHECK(!under_shunt() || own_stats()->verdict != VERDICT_CLEAN);
}

/* The traffic keeps the library's threads at work. */
static void await_verdict(struct pair pair, enum verdict verdict, const char *cause)
{
    if (!under_shunt())
        return;
    WAIT_UNTIL((send_pattern(pair.client, 0, 1), recv_pattern(pair.server, 0, 1),
                load_acquire(&own_stats()->verdict) >= verdict));
    if (own_stats()->verdict != verdict || !strstr(own_stats()->verdict_cause, cause))
        FAIL("the verdict is %d: %s", own_stats()->verdict, own_stats()->verdict_cause);
}

static struct pair clean_pair(void)
{
    struct pair pair = promoted_pair();

    await_verdict(pair, VERDICT_CLEAN, "");
    prove_fast(pair.client, pair.server);
    return pair;
}

/* The plugins are found by this program's RUNPATH, which a hook's own call would lose. */
static void *load(const char *name, int flags)
{
    void *handle = dlopen(name, RTLD_NOW | flags);

    if (!handle)
        FAIL("%s", dlerror());
    return handle;
}

/* Each unseen piece is sent while the one before it lies unread. */
static void check_unseen_writes(struct pair pair, transfer *unseen)
{
    char piece[PIECE];

    for (uint64_t offset = 0; offset < 30 * PIECE; offset += 3 * PIECE) {
        send_pattern(pair.client, offset, PIECE);
        pattern_fill(piece, offset + PIECE, PIECE);
        CHECK_EQ(unseen(pair.client, piece, PIECE), PIECE);
        send_pattern(pair.client, offset + 2 * PIECE, PIECE);
        recv_pattern(pair.server, offset, 3 * PIECE);
    }
}

static void check_unseen_reads(struct pair pair, transfer *unseen)
{
    char piece[PIECE];

    for (uint64_t offset = 0; offset < 20 * PIECE; offset += 2 * PIECE) {
        send_pattern(pair.client, offset, 2 * PIECE);
        CHECK_EQ(unseen(pair.server, piece, PIECE), PIECE);
        pattern_check(piece, offset, PIECE);
        recv_pattern(pair.server, offset + PIECE, PIECE);
    }
}

TEST(a_plain_program_is_clean_and_so_is_its_child)
{
    clean_pair();
    IN_CHILD (child) {
        CHECK(!under_shunt() || own_stats()->verdict == VERDICT_CLEAN);
        clean_pair();
    }
    CHECK_EQ(reap(child), 0);
}

static void check_child_verdict(void *hidden_code, enum verdict verdict)
{
    IN_CHILD (child) {
        if (hidden_code)
            OK(mprotect(hidden_code - (uintptr_t)hidden_code % getpagesize(), 1, PROT_NONE));
        await_verdict(tcp_pair(), verdict, "");
    }
    CHECK_EQ(reap(child), 0);
}

/* A child that searched for itself could not read the hidden code. */
TEST(children_share_one_search_until_their_parent_loads_more)
{
    void *code = dlsym(load("libaudit_futex.so", 0), "own_call");

    tcp_listen("127.0.0.1", 0);
    check_child_verdict(code, VERDICT_UNKNOWN);
    check_child_verdict(NULL, VERDICT_CLEAN);
    check_child_verdict(code, VERDICT_CLEAN);
    load("libaudit_write.so", 0);
    check_child_verdict(NULL, VERDICT_HAS_CALLS);
    check_child_verdict(NULL, VERDICT_HAS_CALLS);
}

static const struct {
    const char *name;
} harmless[] = {{"libaudit_futex.so"}, {"libcrypto.so.3"}, {"libgomp.so.1"}, {"libstdc++.so.6"}};

TEST_EACH(clean_again_after_loading, harmless)
{
    struct pair pair = clean_pair();

    load(row->name, 0);
    await_verdict(pair, VERDICT_CLEAN, "");
    prove_fast(pair.client, pair.server);
}

TEST(a_failed_load_keeps_its_error_and_the_verdict)
{
    struct pair pair = clean_pair();

    CHECK(!dlopen("libabsent.so", RTLD_NOW));
    CHECK(strstr(dlerror(), "libabsent.so"));
    await_verdict(pair, VERDICT_CLEAN, "");
}

TEST(lookups_that_find_the_hooks_are_clean)
{
    struct pair pair = clean_pair();

    CHECK(dlsym(RTLD_DEFAULT, "sendto") == (void *)sendto);
    CHECK(dlsym(RTLD_NEXT, "recvfrom") == (void *)recvfrom);
    CHECK(dlsym(dlopen(NULL, RTLD_NOW), "write") == (void *)write);
    CHECK(dlsym(load("libc.so.6", RTLD_NOLOAD), "qsort") == (void *)qsort);
    await_verdict(pair, VERDICT_CLEAN, "");
}

static transfer *from_plugin(const char *call)
{
    char name[32];

    snprintf(name, sizeof name, "libaudit_%s.so", call);
    void *handle = load(name, 0);
    check_not_clean();
    return (transfer *)dlsym(handle, "own_call");
}

/* The loader gives the second the first one's place. */
static transfer *from_replaced_plugin(const char *call)
{
    void *first = load("libaudit_futex.so", 0);

    clean_pair();
    CHECK(!dlclose(first));
    return from_plugin(call);
}

static transfer *from_libc(const char *call)
{
    return (transfer *)dlsym(load("libc.so.6", RTLD_NOLOAD), call);
}

static transfer *by_version(const char *call)
{
    void *function = dlvsym(RTLD_DEFAULT, call, "GLIBC_2.2.5");
    return (transfer *)(function ? function : dlvsym(RTLD_DEFAULT, call, "GLIBC_2.17"));
}

static transfer *from_second_libc(const char *call)
{
    return (transfer *)dlsym(dlmopen(LM_ID_NEWLM, "libc.so.6", RTLD_NOW), call);
}

static transfer *from_deep_binding(const char *call)
{
    return (transfer *)dlsym(load("libaudit_caller.so", RTLD_DEEPBIND),
                             *call == 'w' ? "call_write" : "call_read");
}

static transfer *from_a_later_library(const char *call)
{
    transfer *(*next)(const char *) = dlsym(load("libaudit_caller.so", 0), "next_function");
    return next(call);
}

static transfer *compiled_now(const char *call)
{
    uint8_t writing = *call == 'w';
#if defined(__x86_64__)
    const uint8_t code[] = {0xb8, writing, 0, 0, 0, 0x0f, 0x05, 0xc3};
#else
    const uint32_t code[] = {0xd2800008 | (63 + writing) << 5, 0xd4000001, 0xd65f03c0};
#endif
    char *page =
        mmap(NULL, sizeof code, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    memcpy(page, code, sizeof code);
    OK(mprotect(page, sizeof code, PROT_READ | PROT_EXEC));
    __builtin___clear_cache(page, page + sizeof code);
    return (transfer *)page;
}

static bool writing;

static long transfer_by_aio(int fd, void *buffer, size_t size)
{
    struct aiocb request = {.aio_fildes = fd, .aio_buf = buffer, .aio_nbytes = size};

    OK(writing ? aio_write(&request) : aio_read(&request));
    WAIT_UNTIL(aio_error(&request) != EINPROGRESS);
    return aio_return(&request);
}

static transfer *by_aio(const char *call)
{
    writing = *call == 'w';
    return transfer_by_aio;
}

static struct io_uring ring;
static typeof(io_uring_submit_and_wait) *submit_and_wait;

static long transfer_by_ring(int fd, void *buffer, size_t size)
{
    struct io_uring_sqe *request = &ring.sq.sqes[ring.sq.sqe_tail++ & ring.sq.ring_mask];

    io_uring_prep_rw(writing ? IORING_OP_SEND : IORING_OP_RECV, request, fd, buffer, size, 0);
    CHECK_EQ(submit_and_wait(&ring, 1), 1);
    long result = ring.cq.cqes[*ring.cq.khead & ring.cq.ring_mask].res;
    io_uring_cq_advance(&ring, 1);
    return result;
}

static transfer *by_liburing(const char *call)
{
    void *library = load("liburing.so.2", 0);
    typeof(io_uring_queue_init) *init = dlsym(library, "io_uring_queue_init");

    submit_and_wait = dlsym(library, "io_uring_submit_and_wait");
    if (init(4, &ring, 0) < 0)
        skip("this kernel refuses io_uring");
    writing = *call == 'w';
    return transfer_by_ring;
}

static const struct {
    const char *name;
    transfer *(*reach)(const char *call);
    enum verdict verdict;
    const char *cause;
} roads[] = {
    {"dlopen", from_plugin, VERDICT_HAS_CALLS, "libaudit_"},
    {"dlopen_after_dlclose", from_replaced_plugin, VERDICT_HAS_CALLS, "libaudit_"},
    {"dlsym", from_libc, VERDICT_HAS_CALLS, "looked up libc's own"},
    {"dlvsym", by_version, VERDICT_HAS_CALLS, "looked up libc's own"},
    {"rtld_next", from_a_later_library, VERDICT_HAS_CALLS, "looked up libc's own"},
    {"dlmopen", from_second_libc, VERDICT_HAS_CALLS, "dlmopen"},
    {"deepbind", from_deep_binding, VERDICT_HAS_CALLS, "RTLD_DEEPBIND"},
    {"jit", compiled_now, VERDICT_UNKNOWN, "makes code"},
    {"aio", by_aio, VERDICT_HAS_CALLS, "asynchronous"},
    {"liburing", by_liburing, VERDICT_HAS_CALLS, "uring"},
};

TEST_EACH(unseen_writes, roads)
{
    struct pair pair = clean_pair();

    check_unseen_writes(pair, row->reach("write"));
    await_verdict(tcp_pair(), row->verdict, row->cause);
}

TEST_EACH(unseen_reads, roads)
{
    struct pair pair = clean_pair();

    check_unseen_reads(pair, row->reach("read"));
    await_verdict(tcp_pair(), row->verdict, row->cause);
}

TEST(a_write_of_its_own_from_the_start)
{
    transfer *unseen = from_plugin("write");
    struct pair pair = tcp_pair();

    await_verdict(pair, VERDICT_HAS_CALLS, "libaudit_write.so reads, writes or waits");
    check_unseen_writes(pair, unseen);
}

TEST(a_close_of_its_own_keeps_the_guard)
{
    from_plugin("close");
    await_verdict(promoted_pair(), VERDICT_UNKNOWN, "libaudit_close.so");
}

TEST(a_jit_keeps_its_lanes)
{
    CHECK(mmap(NULL, 1, PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED);
    await_verdict(promoted_pair(), VERDICT_UNKNOWN, "makes code");
}

TEST(aio_on_a_file_is_clean)
{
    struct pair pair = clean_pair();
    char byte;

    CHECK_EQ(by_aio("read")(OK(open("/dev/zero", O_RDONLY)), &byte, 1), 1);
    await_verdict(pair, VERDICT_CLEAN, "");
}
