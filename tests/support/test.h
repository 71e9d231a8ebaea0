/* The test harness: named cases, checks, and the process and namespace helpers that they share.
 *
 * A test program is a set of cases; the harness supplies main(). Each case runs in a process group
 * and a network namespace of its own (as that namespace's root), under a time limit, beside others.
 *
 *     PROGRAM [--list] [--jobs N] [--timeout SECONDS] [PATTERN...] [-PATTERN...]
 *
 * TEST_SHUNT says who has the library: unset for nobody, or both, client or server. */
#pragma once

#include "base/base.h"
#include "base/clock.h"

#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>
#include <unistd.h>

/* How long to wait for what must happen. Only a failing test waits this long. */
#define PATIENCE_MS 15000

/* TEST(name) { ... } is one case. TEST_EACH(name, table) { ... } is a case for each `row` of an
 * array of structs whose first member is `const char *name`. */
#define TEST(name) TEST_DEFINE(name, false, test_no_rows)
#define TEST_EACH(name, table) TEST_DEFINE(name, false, table)

/* These bodies run in two fresh processes at once, the client and the server: see ends.h. */
#define TEST_ENDS(name) TEST_DEFINE(name, true, test_no_rows)
#define TEST_ENDS_EACH(name, table) TEST_DEFINE(name, true, table)

/* A failed check ends the case, from any of its threads or forked children. */
#define FAIL(...) test_fail(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK(condition) ((condition) ? (void)0 : FAIL("%s is false (errno: %m)", #condition))
#define CHECK_EQ(got, want) CHECK_THAT(got, ==, want)
#define CHECK_GE(got, least) CHECK_THAT(got, >=, least)
#define CHECK_LE(got, most) CHECK_THAT(got, <=, most)
#define CHECK_STR(got, want) test_check_text(__FILE__, __LINE__, #got, got, want)
/* The call returns -1 with this errno. */
#define CHECK_ERRNO(call, want) test_check_errno(__FILE__, __LINE__, #call, call, want)
/* The call's result, which must not be negative. */
#define OK(call) OK_AS(call, #call, TEST_JOIN(result_, __COUNTER__))
#define WAIT_UNTIL(condition)                          \
    for (uint64_t began_ = clock_now(); !(condition);) \
    test_keep_waiting(__FILE__, __LINE__, #condition, began_)

/* Says how far the case has come, such as a seed, for the report of any kind of failure. */
__attribute__((format(printf, 1, 2))) void test_note(const char *format, ...);
[[noreturn]] void skip(const char *reason);
void sleep_ms(unsigned milliseconds);
void stay_on_core(int core);
/* Runs a shell command, without Shunt, and fails unless it succeeds. */
__attribute__((format(printf, 1, 2))) void shell(const char *format, ...);

/* TEST_SEED, or 1; and TEST_ROUNDS, or `usual`. */
unsigned first_seed(void);
unsigned round_count(unsigned usual);

/* IN_CHILD(pid) { ... } declares `pid` and runs the block in a forked child, which then exits. */
#define IN_CHILD(pid)       \
    pid_t pid = OK(fork()); \
    for (; (pid) == 0; (pid) = (_exit(0), 1))
/* Waits for a child and returns its exit status, or 128 plus the signal that ended it. */
int reap(pid_t pid);
/* Whether a thread or process sleeps in the kernel. */
bool is_asleep(pid_t tid);
void await_asleep(pid_t tid);

#define NOBODY 65534
/* Both skip unless this process may change its user. */
void need_other_users(void);
void become_user(uid_t user);

/* Becomes root of a new user namespace, and also unshares the CLONE_ flags in `others`. */
bool enter_user_namespace(int others);
/* Moves the process into a new network namespace with loopback up; each case begins in one. */
void enter_private_network(void);

/* The rest is the macros' machinery. */

struct test {
    const char *name;
    void (*body)(const void *row);
    bool two_ends;
    const void *rows;
    size_t row_size, row_count;
    struct test *next;
};

static const char *const test_no_rows[1] = {NULL};

#define TEST_DEFINE(id, ends, table)                                                               \
    static void test_##id(const typeof((table)[0]) *row);                                          \
    static void call_##id(const void *row)                                                         \
    {                                                                                              \
        test_##id(row);                                                                            \
    }                                                                                              \
    __attribute__((constructor)) static void add_##id(void)                                        \
    {                                                                                              \
        static struct test test = {#id, call_##id, ends, table, sizeof(table)[0], COUNT_OF(table), \
                                   NULL};                                                          \
        test_add(&test);                                                                           \
    }                                                                                              \
    static void test_##id([[maybe_unused]] const typeof((table)[0]) *row)

#define TEST_JOIN(a, b) TEST_PASTE(a, b)
#define TEST_PASTE(a, b) a##b
#define OK_AS(call, text, result) \
    ({                            \
        auto result = (call);     \
        if (result < 0)           \
            FAIL("%s: %m", text); \
        result;                   \
    })

#define CHECK_THAT(got, relation, want)                                                     \
    ({                                                                                      \
        long long got_ = (long long)(got), want_ = (long long)(want);                       \
        if (!(got_ relation want_))                                                         \
            FAIL("%s is %lld, expected %s %lld (errno: %m)", #got, got_, #relation, want_); \
    })

void test_add(struct test *test);
[[noreturn]] __attribute__((format(printf, 3, 4))) void test_fail(const char *file, int line,
                                                                  const char *format, ...);
void test_check_text(const char *file, int line, const char *what, const char *got,
                     const char *want);
void test_check_errno(const char *file, int line, const char *what, long result, int want);
void test_keep_waiting(const char *file, int line, const char *what, uint64_t began);
