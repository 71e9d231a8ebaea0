/* The runner. It makes no socket, so each case meets the library as a fresh program would. */
#include "support/board.h"
#include "support/path.h"

#include <fnmatch.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#define MOST_CASES 2048
#define MOST_JOBS 32
#define EXIT_SKIPPED 77

struct test_case {
    char name[128];
    const struct test *test;
    const void *row;
};

struct job {
    const struct test_case *running;
    struct board *board;
    pid_t pid;
    uint64_t began;
};

static struct test *tests, **tests_end = &tests;
static struct test_case cases[MOST_CASES];
static size_t case_count;
static struct job jobs[MOST_JOBS];
static unsigned job_limit = 4, timeout_s = 60, totals[3];

void test_add(struct test *test)
{
    *tests_end = test;
    tests_end = &test->next;
}

static bool is_chosen(const char *name, char **patterns)
{
    bool wanted = false, any_wanted = false;
    for (; *patterns; patterns++) {
        bool excludes = **patterns == '-';
        bool matches = fnmatch(*patterns + excludes, name, FNM_LEADING_DIR) == 0;
        if (excludes && matches)
            return false;
        any_wanted |= !excludes;
        wanted |= matches;
    }
    return wanted || !any_wanted;
}

static void choose_cases(char **patterns)
{
    for (const struct test *test = tests; test; test = test->next) {
        if (shunt_on_one_end() && !test->two_ends)
            continue;
        for (size_t i = 0; i < test->row_count; i++) {
            CHECK(case_count < MOST_CASES);
            struct test_case *next = &cases[case_count];
            next->test = test;
            next->row = (const char *)test->rows + i * test->row_size;
            const char *row_name = *(const char *const *)next->row;
            snprintf(next->name, sizeof next->name, "%s%s%s", test->name, row_name ? "/" : "",
                     row_name ? row_name : "");
            case_count += is_chosen(next->name, patterns);
        }
    }
}

static struct board *map_board(int fd)
{
    struct board *mapped = mmap(NULL, sizeof *mapped, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    CHECK(mapped != MAP_FAILED);
    return mapped;
}

[[noreturn]] static void run_body(const struct test_case *chosen, int board_fd)
{
    close(board_fd);
    CHECK_EQ(shunt_present(), under_shunt());
    chosen->test->body(chosen->row);
    exit(0);
}

static void start(struct job *job, const struct test_case *chosen)
{
    int board_fd = OK(memfd_create("test-board", 0));
    OK(ftruncate(board_fd, sizeof *board));
    *job = (struct job){chosen, map_board(board_fd), 0, clock_now()};
    IN_CHILD (child) {
        board = job->board;
        OK(setpgid(0, 0));
        OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
        enter_private_network();
        if (!chosen->test->two_ends)
            run_body(chosen, board_fd);
        ends_supervise(chosen->name, board_fd);
    }
    job->pid = child;
    close(board_fd);
}

/* Reports the job and frees it, if it has ended, reached a verdict or run out of time. */
static void collect(struct job *job)
{
    struct board *shared = job->board;
    uint64_t took = clock_now() - job->began;
    siginfo_t ended = {0};
    OK(waitid(P_PID, (id_t)job->pid, &ended, WEXITED | WNOHANG | WNOWAIT));
    bool late = !ended.si_pid && took > timeout_s * SECOND;
    if (!ended.si_pid && !late && !load_acquire(&shared->message[0]))
        return;
    if (!ended.si_pid)
        sleep_ms(10); /* for the rest of the message */
    kill(-job->pid, SIGKILL);
    int status = reap(job->pid);
    if (shared->outcome == OUTCOME_OPEN && status != 0) {
        shared->outcome = OUTCOME_FAILED;
        snprintf(shared->message, sizeof shared->message,
                 late ? "still running after %d s" : "ended with status %d",
                 late ? (int)timeout_s : status);
    }
    static const char *const words[] = {"ok  ", "FAIL", "skip"};
    printf("%s %s (%d ms)%s%s\n", words[shared->outcome], job->running->name,
           (int)(took / MILLISECOND), shared->outcome ? ": " : "", shared->message);
    if (shared->outcome == OUTCOME_FAILED && shared->note[0])
        printf("     at %s\n", shared->note);
    fflush(stdout);
    totals[shared->outcome]++;
    munmap(shared, sizeof *shared);
    job->running = NULL;
}

static int run_cases(void)
{
    size_t started = 0;
    while (totals[OUTCOME_OPEN] + totals[OUTCOME_FAILED] + totals[OUTCOME_SKIPPED] < case_count) {
        for (struct job *job = jobs; job < jobs + job_limit; job++) {
            if (job->running)
                collect(job);
            if (!job->running && started < case_count)
                start(job, &cases[started++]);
        }
        sleep_ms(2);
    }
    printf("%u passed, %u failed, %u skipped\n", totals[OUTCOME_OPEN], totals[OUTCOME_FAILED],
           totals[OUTCOME_SKIPPED]);
    return totals[OUTCOME_FAILED] ? 1 : totals[OUTCOME_OPEN] ? 0 : EXIT_SKIPPED;
}

static unsigned number(const char *text)
{
    CHECK(text);
    return (unsigned)strtoul(text, NULL, 10);
}

int main(int argc, char **argv)
{
    if (argc == 5 && strcmp(argv[1], "--end") == 0) {
        int board_fd = (int)number(argv[3]);
        board = map_board(board_fd);
        ends_become(argv[2]);
        choose_cases(argv + 4);
        CHECK(case_count > 0);
        run_body(cases, board_fd);
    }
    bool list = false;
    for (argv++; *argv && strncmp(*argv, "--", 2) == 0; argv++) {
        if (strcmp(*argv, "--list") == 0)
            list = true;
        else if (strcmp(*argv, "--jobs") == 0)
            job_limit = number(*++argv);
        else if (strcmp(*argv, "--timeout") == 0)
            timeout_s = number(*++argv);
        else
            FAIL("unknown option %s", *argv);
    }
    CHECK(job_limit >= 1 && job_limit <= MOST_JOBS);
    choose_cases(argv);
    if (case_count == 0)
        FAIL("no case matches");
    for (size_t i = 0; list && i < case_count; i++)
        puts(cases[i].name);
    return list ? 0 : run_cases();
}
