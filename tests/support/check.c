#include "support/board.h"

#include <stdarg.h>

struct board *board;

[[noreturn]] static void conclude(enum outcome outcome, const char *where, const char *text)
{
    if (!board)
        fprintf(stderr, "%s%s\n", where, text);
    else if (compare_swap(&board->outcome, OUTCOME_OPEN, outcome))
        snprintf(board->message, sizeof board->message, "%s%s%s", ends_label(), where, text);
    _exit(1);
}

void test_fail(const char *file, int line, const char *format, ...)
{
    char text[768], where[128];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    snprintf(where, sizeof where, "%s:%d: ", basename(file), line);
    conclude(OUTCOME_FAILED, where, text);
}

void test_note(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(board->note, sizeof board->note, format, arguments);
    va_end(arguments);
}

void skip(const char *reason)
{
    conclude(OUTCOME_SKIPPED, "", reason);
}

void test_check_text(const char *file, int line, const char *what, const char *got,
                     const char *want)
{
    if (!got || strcmp(got, want) != 0)
        test_fail(file, line, "%s is \"%s\", expected \"%s\"", what, got ? got : "(null)", want);
}

void test_check_errno(const char *file, int line, const char *what, long result, int want)
{
    if (result != -1)
        test_fail(file, line, "%s returned %ld, expected \"%s\"", what, result, strerror(want));
    if (errno != want)
        test_fail(file, line, "%s gave \"%m\", expected \"%s\"", what, strerror(want));
}

void test_keep_waiting(const char *file, int line, const char *what, uint64_t began)
{
    uint64_t waited = clock_now() - began;
    if (waited > PATIENCE_MS * MILLISECOND)
        test_fail(file, line, "%s never came true", what);
    usleep(waited < 2 * MILLISECOND ? 50 : 1000);
}
