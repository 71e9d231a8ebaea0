/* The calls that start programs, end the process, or change what it may do. */
#include "hook/process.h"

#include <alloca.h>
#include <linux/capability.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>
#include <wordexp.h>

#include "hook/hook.h"
#include "proc/process.h"
#include "proc/service.h"
#include "sock/sock.h"

int capset(cap_user_header_t header, const struct __user_cap_data_struct *data);

void before_exec(void)
{
    process.executing = table_end && process_is_self();
    table_hand_over_all(false);
    process.executing = false;
    service_quiesce(false);
}

HOOK int execve(const char *path, char *const arguments[], char *const environment[])
{
    before_exec();
    return real(execve)(path, arguments, environment);
}

HOOK int execvpe(const char *file, char *const arguments[], char *const environment[])
{
    before_exec();
    return real(execvpe)(file, arguments, environment);
}

HOOK int execveat(int folder, const char *path, char *const arguments[], char *const environment[],
                  int flags)
{
    before_exec();
    return real(execveat)(folder, path, arguments, environment, flags);
}

HOOK int fexecve(int fd, char *const arguments[], char *const environment[])
{
    before_exec();
    return real(fexecve)(fd, arguments, environment);
}

HOOK int execv(const char *path, char *const arguments[])
{
    return execve(path, arguments, environ);
}

HOOK int execvp(const char *file, char *const arguments[])
{
    return execvpe(file, arguments, environ);
}

static int exec_list(typeof(&execve) exec, const char *path, const char *first, va_list rest,
                     bool has_environment)
{
    size_t count = 1;
    va_list counting;

    va_copy(counting, rest);
    while (first && va_arg(counting, char *))
        count++;
    va_end(counting);

    char **arguments = alloca((count + 1) * sizeof *arguments);
    arguments[0] = (char *)first;
    for (size_t i = 1; i <= count; i++)
        arguments[i] = first ? va_arg(rest, char *) : NULL;
    return exec(path, arguments, has_environment ? va_arg(rest, char **) : environ);
}

#define EXEC_LIST(name, exec, has_environment)                            \
    HOOK int name(const char *path, const char *first, ...)               \
    {                                                                     \
        va_list rest;                                                     \
        va_start(rest, first);                                            \
        int result = exec_list(exec, path, first, rest, has_environment); \
        va_end(rest);                                                     \
        return result;                                                    \
    }

EXEC_LIST(execl, execve, false)
EXEC_LIST(execle, execve, true)
EXEC_LIST(execlp, execvpe, false)

/* These start a program without running fork's handlers or calling our exec. */

HOOK int posix_spawn(pid_t *restrict pid, const char *restrict path,
                     const posix_spawn_file_actions_t *restrict actions,
                     const posix_spawnattr_t *restrict attributes, char *const arguments[restrict],
                     char *const environment[restrict])
{
    table_hand_over_all(false);
    return real(posix_spawn)(pid, path, actions, attributes, arguments, environment);
}

HOOK int posix_spawnp(pid_t *pid, const char *file, const posix_spawn_file_actions_t *actions,
                      const posix_spawnattr_t *attributes, char *const arguments[],
                      char *const environment[])
{
    table_hand_over_all(false);
    return real(posix_spawnp)(pid, file, actions, attributes, arguments, environment);
}

HOOK int posix_spawn_file_actions_adddup2(posix_spawn_file_actions_t *actions, int fd, int copy)
{
    table_hand_over(fd, REASON_HANDED);
    return real(posix_spawn_file_actions_adddup2)(actions, fd, copy);
}

HOOK int system(const char *command)
{
    table_hand_over_all(false);
    return real(system)(command);
}

HOOK FILE *popen(const char *command, const char *mode)
{
    table_hand_over_all(false);
    return real(popen)(command, mode);
}

HOOK int wordexp(const char *restrict words, wordexp_t *restrict result, int flags)
{
    if (!(flags & WRDE_NOCMD))
        table_hand_over_all(false);
    return real(wordexp)(words, result, flags);
}

void before_bare_fork(unsigned long flags)
{
    if (flags & CLONE_VM)
        return;
    if (flags & CLONE_FILES)
        table_hand_over_all(true);
    share_before_fork();
}

void after_bare_fork(unsigned long flags, bool in_child)
{
    if (flags & CLONE_VM)
        return;
    /* libc's locks are as the fork found them, so the child cannot start our threads. */
    process.exiting |= in_child;
    share_after_fork(in_child);
}

/* pthread_atfork() calls this. Ours must be the first, so that no other handler runs while we hold
 * our locks; but another library's constructor may come before ours. */
HOOK int __register_atfork(void (*prepare)(void), void (*parent)(void), void (*child)(void),
                           void *library)
{
    share_watch_forks();
    return real(__register_atfork)(prepare, parent, child, library);
}

HOOK pid_t _Fork(void)
{
    before_bare_fork(0);
    pid_t pid = real(_Fork)();
    after_bare_fork(0, !pid);
    return pid;
}

struct clone_start {
    int (*run)(void *);
    void *argument;
};

static int start_clone(void *argument)
{
    const struct clone_start *start = argument;

    after_bare_fork(0, true);
    return start->run(start->argument);
}

HOOK int clone(int (*run)(void *), void *stack, int flags, void *argument, ...)
{
    struct clone_start start = {run, argument};
    va_list rest;

    va_start(rest, argument);
    void *parent_tid = va_arg(rest, void *), *tls = va_arg(rest, void *),
         *child_tid = va_arg(rest, void *);
    va_end(rest);
    if (flags & (CLONE_VM | CLONE_SETTLS))
        process.lends_memory = true;
    if (!run || (flags & (CLONE_VM | CLONE_SETTLS)))
        return real(clone)(run, stack, flags, argument, parent_tid, tls, child_tid);

    before_bare_fork((unsigned)flags);
    int pid = real(clone)(start_clone, stack, flags, &start, parent_tid, tls, child_tid);
    after_bare_fork((unsigned)flags, false);
    return pid;
}

/* Its parent exits unseen. */
HOOK int daemon(int keep_folder, int keep_descriptors)
{
    service_quiesce(false);
    return real(daemon)(keep_folder, keep_descriptors);
}

static void finish(bool flush)
{
    bool passed = report_exit();

    sock_exit();
    if (passed)
        return;
    if (flush)
        fflush(NULL);
    sys(exit_group, EXIT_NOT_FAST);
}

__attribute__((destructor)) void before_exit(void)
{
    finish(true);
}

HOOK void _exit(int status)
{
    finish(false);
    for (;;)
        sys(exit_group, status);
}
HOOK_ALIAS(_Exit, _exit);

HOOK void pthread_exit(void *result)
{
    if (!process.sandboxed && sys(gettid) == process.pid)
        thread_main_left();
    real(pthread_exit)(result);
    unreachable();
}

/* libc's setuid() and its kin apply to every thread, ours too. The rest apply to the caller alone,
 * or need it to be alone. */

HOOK int unshare(int flags)
{
    service_quiesce(false);
    return real(unshare)(flags);
}

HOOK int setns(int fd, int kind)
{
    service_quiesce(false);
    return real(setns)(fd, kind);
}

HOOK int capset(cap_user_header_t header, const struct __user_cap_data_struct *data)
{
    service_quiesce(false);
    return real(capset)(header, data);
}

void before_prctl(int option, unsigned long mode, unsigned long filter)
{
    if (option == PR_SET_SECCOMP && (mode == SECCOMP_MODE_STRICT || filter))
        service_quiesce(true);
    else if (option == PR_SET_KEEPCAPS || option == PR_SET_SECUREBITS ||
             option == PR_CAPBSET_DROP ||
             (option == PR_CAP_AMBIENT && mode != PR_CAP_AMBIENT_IS_SET))
        service_quiesce(false);
}

HOOK int prctl(int option, ...)
{
    unsigned long a[4];
    va_list rest;

    va_start(rest, option);
    for (size_t i = 0; i < COUNT_OF(a); i++)
        a[i] = va_arg(rest, unsigned long);
    va_end(rest);
    before_prctl(option, a[0], a[1]);
    return real(prctl)(option, a[0], a[1], a[2], a[3]);
}
