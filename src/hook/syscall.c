/* syscall(): a call that has a hook goes through it. */
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/io_uring.h>
#include <linux/sched.h>
#include <linux/seccomp.h>
#include <stdarg.h>
#include <sys/ioctl.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include "hook/hook.h"
#include "hook/process.h"
#include "proc/process.h"
#include "proc/service.h"
#include "wait/wait.h"

#define LIBUV_RING_ENTRIES 256

/* Every argument of these is an integer or a pointer, and so travels in a register of its own. */
#define AS(name, result_type)                                                               \
    (__extension__({                                                                        \
        result_type (*volatile call_)(long, long, long, long, long, long) = (void *)(name); \
        call_(a[0], a[1], a[2], a[3], a[4], a[5]);                                          \
    }))
#define INT_CALL(name) \
    case SYS_##name:   \
        return *result = AS(name, int), true
#define SIZE_CALL(name) \
    case SYS_##name:    \
        return *result = AS(name, ssize_t), true

static bool call_hook(long number, const long *a, long *result)
{
    switch (number) {
        SIZE_CALL(read);
        SIZE_CALL(write);
        SIZE_CALL(readv);
        SIZE_CALL(writev);
        SIZE_CALL(sendto);
        SIZE_CALL(recvfrom);
        SIZE_CALL(sendmsg);
        SIZE_CALL(recvmsg);
        SIZE_CALL(sendfile);
        SIZE_CALL(splice);
        INT_CALL(sendmmsg);
        INT_CALL(recvmmsg);
        INT_CALL(socket);
        INT_CALL(bind);
        INT_CALL(listen);
        INT_CALL(connect);
        INT_CALL(accept);
        INT_CALL(accept4);
        INT_CALL(shutdown);
        INT_CALL(setsockopt);
        INT_CALL(getsockopt);
        INT_CALL(close);
        INT_CALL(close_range);
        INT_CALL(dup);
        INT_CALL(dup3);
        INT_CALL(epoll_create1);
        INT_CALL(epoll_ctl);
        INT_CALL(epoll_pwait);
        INT_CALL(epoll_pwait2);
#ifdef SYS_poll
        INT_CALL(poll);
        INT_CALL(select);
        INT_CALL(dup2);
        INT_CALL(epoll_create);
        INT_CALL(epoll_wait);
#endif
    default:
        return false;
    }
}

/* libc's forms of these hide that the kernel leaves the time that remains. */
static long call_with_timeout(long number, const long *a)
{
    struct timespec *timeout = (struct timespec *)a[number == SYS_ppoll ? 2 : 4];
    uint64_t start = clock_now();
    long result = number == SYS_ppoll
                      ? AS(ppoll, int)
                      : pselect((int)a[0], (fd_set *)a[1], (fd_set *)a[2], (fd_set *)a[3], timeout,
                                a[5] ? *(const sigset_t **)a[5] : NULL);

    if (timeout && is_timeout(timeout)) {
        uint64_t whole = clock_from_timespec(*timeout);
        *timeout = clock_to_timespec(whole - min_u64(whole, clock_now() - start));
    }
    return result;
}

static void take_notice(long number, const long *a)
{
    switch (number) {
    case SYS_preadv2:
    case SYS_pwritev2:
        table_hand_over((int)a[0], REASON_CALL);
        break;
    case SYS_execve:
    case SYS_execveat:
        before_exec();
        break;
    case SYS_exit_group:
        before_exit();
        break;
    case SYS_prctl:
        before_prctl((int)a[0], (unsigned long)a[1], (unsigned long)a[2]);
        break;
    case SYS_seccomp:
        if (a[0] == SECCOMP_SET_MODE_STRICT ? !a[1] : a[0] == SECCOMP_SET_MODE_FILTER && a[2])
            service_quiesce(true);
        break;
    case SYS_setuid:
    case SYS_setgid:
    case SYS_setreuid:
    case SYS_setregid:
    case SYS_setresuid:
    case SYS_setresgid:
    case SYS_setgroups:
    case SYS_capset:
    case SYS_unshare:
    case SYS_setns:
    case SYS_landlock_restrict_self:
        service_quiesce(false);
        break;
    case SYS_mmap:
    case SYS_mprotect:
    case SYS_pkey_mprotect:
        audit_note_protection((int)a[2]);
        break;
    case SYS_io_uring_setup:
    case SYS_io_uring_enter:
        audit_note_calls("it uses io_uring");
        break;
    case SYS_io_setup:
        audit_note_calls("it uses the kernel's asynchronous I/O");
        break;
    default:
        break;
    }
}

/* clone()'s flags, or CLONE_VM for a call that is no fork. */
static unsigned long fork_flags(long number, const long *a)
{
    if (number == SYS_clone3 && a[0] && a[1] >= CLONE_ARGS_SIZE_VER0)
        return ((const struct clone_args *)a[0])->flags;
#ifdef SYS_fork
    if (number == SYS_fork)
        return 0;
#endif
    return number == SYS_clone ? (unsigned long)a[0] : CLONE_VM;
}

extern int uv_loop_init(void *loop) __attribute__((weak, visibility("default")));

/* libuv makes a ring of this shape only to batch its epoll_ctl() calls, and makes them one by one
 * if it gets none. With the ring, every Node.js program would stay on the kernel. */
static bool is_libuvs_epoll_ring(const long *a, const void *caller)
{
    const struct io_uring_params *wanted = (const void *)a[1];
    Dl_info callers, libuvs;

    return uv_loop_init && settings.paths && (unsigned)a[0] == LIBUV_RING_ENTRIES && wanted &&
           !(wanted->flags & IORING_SETUP_SQPOLL) && dladdr(caller, &callers) &&
           dladdr((const void *)uv_loop_init, &libuvs) && callers.dli_fbase == libuvs.dli_fbase;
}

HOOK long syscall(long number, ...)
{
    long a[6], result;
    va_list rest;

    va_start(rest, number);
    for (size_t i = 0; i < COUNT_OF(a); i++)
        a[i] = va_arg(rest, long);
    va_end(rest);

    if (call_hook(number, a, &result))
        return result;
    if (number == SYS_fcntl && table_get((int)a[0]))
        return fcntl((int)a[0], (int)a[1], a[2]);
    if (number == SYS_ioctl && table_get((int)a[0]))
        return ioctl((int)a[0], (unsigned long)a[1], a[2]);
    if ((number == SYS_ppoll || number == SYS_pselect6) && wait_is_needed())
        return call_with_timeout(number, a);
    if (number == SYS_io_uring_setup && is_libuvs_epoll_ring(a, __builtin_return_address(0)))
        return sys_to_libc(-ENOSYS);
    take_notice(number, a);

    unsigned long flags = fork_flags(number, a);
    if ((flags & CLONE_VM) && (number == SYS_clone || number == SYS_clone3))
        process.lends_memory = true;
    before_bare_fork(flags);
    result = real(syscall)(number, a[0], a[1], a[2], a[3], a[4], a[5]);
    after_bare_fork(flags, !result);
    return result;
}
