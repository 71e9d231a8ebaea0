#include "base/log.h"

#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "base/settings.h"
#include "base/sys.h"

#define LINE_MOST 1024

bool log_uses_stderr(void)
{
    return settings.log_level != LOG_OFF && !settings.log_file[0];
}

void log_defuse(char *text, size_t size)
{
    for (size_t i = 0; i < size; i++) {
        unsigned char c = (unsigned char)text[i];
        bool wide = c == 0xc2 && i + 1 < size && ((unsigned char)text[i + 1] & 0xe0) == 0x80;
        if (wide)
            text[i + 1] = '?';
        if (wide || c < ' ' || c == 0x7f)
            text[i] = '?';
    }
}

/* Opened for each line, so that the program never finds a descriptor that it did not make. */
static NOINLINE long open_file(void)
{
    char path[PATH_MAX + 16];
    const char *name = settings.log_file, *mark = strstr(name, "%d");

    if (mark) {
        snprintf(path, sizeof path, "%.*s%ld%s", (int)(mark - name), name, sys(getpid), mark + 2);
        name = path;
    }
    return sys(openat, AT_FDCWD, name, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC | O_NOCTTY, 0644);
}

static __attribute__((format(printf, 2, 0))) void say(bool with_pid, const char *format,
                                                      va_list arguments)
{
    int saved = errno;
    char line[LINE_MOST];
    size_t size = (size_t)(with_pid ? snprintf(line, sizeof line, "shunt[%ld]: ", sys(getpid))
                                    : snprintf(line, sizeof line, "shunt: "));
    int wanted = vsnprintf(line + size, sizeof line - size, format, arguments);

    size = min_u64(size + (wanted < 0 ? 0 : (size_t)wanted), sizeof line - 1);
    log_defuse(line, size);
    line[size++] = '\n';

    long file = settings.log_file[0] ? open_file() : -1;
    sys(write, file < 0 ? STDERR_FILENO : file, line, size);
    if (file >= 0)
        sys(close, file);
    errno = saved;
}

void log_at(enum log_level level, const char *format, ...)
{
    if (level > settings.log_level)
        return;
    va_list arguments;
    va_start(arguments, format);
    say(true, format, arguments);
    va_end(arguments);
}

void log_notice(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    say(false, format, arguments);
    va_end(arguments);
}
