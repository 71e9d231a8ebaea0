/* The library's log. It is silent by default, does not allocate, and leaves errno alone. */
#pragma once

#include "base/base.h"

enum log_level {
    LOG_OFF,
    LOG_ERROR,
    LOG_WARN,
    LOG_INFO,
    LOG_DEBUG,
};

void log_at(enum log_level level, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Says at any level what the user has asked for or got wrong. */
void log_notice(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Replaces control characters, so that other people's text cannot steer a terminal. */
void log_defuse(char *text, size_t size);

/* Whether log_at() may write to descriptor 2. */
bool log_uses_stderr(void);
