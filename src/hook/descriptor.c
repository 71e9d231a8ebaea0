/* The calls that close, copy or wrap a descriptor. */
#include <execinfo.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "base/reason.h"
#include "hook/hook.h"
#include "proc/hidden.h"
#include "proc/process.h"
#include "proc/service.h"
#include "sock/sock.h"

int __vdprintf_chk(int fd, int flag, const char *format, va_list arguments);

HOOK int close(int fd)
{
    if (hidden_is(fd))
        return (int)sys_to_libc(-EBADF);
    table_close(fd);
    self.kernel_calls++;
    return real(close)(fd);
}
HOOK_ALIAS(__close, close);

/* Closes those between `first` and the last hidden one up to `last`, and returns where to go on. */
static unsigned close_around_hidden(unsigned first, unsigned last, int flags)
{
    for (int kept; (kept = hidden_from(first)) >= 0 && (unsigned)kept <= last; first = kept + 1)
        if (first < (unsigned)kept)
            real(close_range)(first, kept - 1, flags);
    return first;
}

HOOK int close_range(unsigned first, unsigned last, int flags)
{
    /* The other threads keep the old table, which ours would no longer describe. */
    if ((flags & CLOSE_RANGE_UNSHARE) && process_is_self())
        service_quiesce(false);
    self.kernel_calls++;
    if (!(flags & ~CLOSE_RANGE_UNSHARE) && first <= last) {
        table_close_range(first, last);
        first = close_around_hidden(first, last, flags);
        if (first > last)
            return 0;
    }
    return real(close_range)(first, last, flags);
}

HOOK void closefrom(int first)
{
    first = first < 0 ? 0 : first;
    table_close_range((unsigned)first, ~0u);
    self.kernel_calls++;
    real(closefrom)((int)close_around_hidden((unsigned)first, ~0u, 0));
}

static int copied(int fd, int copy)
{
    if (copy >= 0 && copy != fd)
        table_dup(fd, copy);
    return copy;
}

/* Any open descriptor may have a stream on it, but for a socket that fdopen() has not pinned. */
static bool may_have_stream(int fd)
{
    const struct sock *sock = sock_find(fd);

    return sock ? sock->pinned : !process.sandboxed && sys(fcntl, fd, F_GETFD) >= 0;
}

static void before_replacing(int fd, int copy)
{
    self.kernel_calls++;
    hidden_make_way(copy);
    if (copy != fd && sock_find(fd) && may_have_stream(copy))
        table_hand_over(fd, REASON_STDIO);
    if (!table_get(copy) || copy == fd || (!process.sandboxed && sys(fcntl, fd, F_GETFD) < 0))
        return;
    if (process_is_self())
        table_close(copy);
    else
        table_hand_over(copy, REASON_HANDED);
}

HOOK int dup(int fd)
{
    return copied(fd, real(dup)(fd));
}

HOOK int dup2(int fd, int copy)
{
    before_replacing(fd, copy);
    return copied(fd, real(dup2)(fd, copy));
}
HOOK_ALIAS(__dup2, dup2);

HOOK int dup3(int fd, int copy, int flags)
{
    if (!(flags & ~O_CLOEXEC))
        before_replacing(fd, copy);
    return copied(fd, real(dup3)(fd, copy, flags));
}

HOOK FILE *fdopen(int fd, const char *mode)
{
    table_hand_over(fd, REASON_STDIO);
    return real(fdopen)(fd, mode);
}

/* A memory stream has no descriptor, and leaves any number in `_fileno`. */
static void before_closing(FILE *stream)
{
    int saved = errno, fd = fileno_unlocked(stream);

    errno = saved;
    table_close(fd);
}

HOOK int fclose(FILE *stream)
{
    before_closing(stream);
    return real(fclose)(stream);
}

HOOK FILE *freopen(const char *restrict path, const char *restrict mode, FILE *restrict stream)
{
    before_closing(stream);
    return real(freopen)(path, mode, stream);
}
HOOK_ALIAS(freopen64, freopen);

HOOK int vdprintf(int fd, const char *restrict format, va_list arguments)
{
    table_hand_over(fd, REASON_STDIO);
    return real(vdprintf)(fd, format, arguments);
}

HOOK int __vdprintf_chk(int fd, int flag, const char *format, va_list arguments)
{
    table_hand_over(fd, REASON_STDIO);
    return real(__vdprintf_chk)(fd, flag, format, arguments);
}

HOOK int dprintf(int fd, const char *restrict format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    int result = vdprintf(fd, format, arguments);
    va_end(arguments);
    return result;
}

HOOK int __dprintf_chk(int fd, int flag, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    int result = __vdprintf_chk(fd, flag, format, arguments);
    va_end(arguments);
    return result;
}

HOOK void backtrace_symbols_fd(void *const *addresses, int count, int fd)
{
    table_hand_over(fd, REASON_STDIO);
    real(backtrace_symbols_fd)(addresses, count, fd);
}
