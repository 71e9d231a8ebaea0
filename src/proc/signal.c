#include "proc/signal.h"

#include <ucontext.h>

#include "base/real.h"
#include "base/sys.h"

typedef void (*handler)(int, siginfo_t *, void *);

/* Only the handler and SA_SIGINFO differ from what the kernel has. */
static struct wrapped {
    handler run;
    bool wants_info;
} wrapped[NSIG];

/* A fault cannot be held back, and ends no wait. */
static bool is_wrapped_kind(int number)
{
    return number > 0 && number < NSIG && number != SIGSEGV && number != SIGBUS &&
           number != SIGFPE && number != SIGILL && number != SIGTRAP && number != SIGSYS &&
           number != SIGABRT;
}

bool signal_holds_lock(void)
{
    const void **holding = self.record->holding;

    return self.locks || holding[HOLD_SET] || holding[HOLD_RECEIVE] || holding[HOLD_SEND];
}

static void wrapper(int number, siginfo_t *info, void *context);

/* Queues the signal to this thread again, blocked, so that the kernel delivers it in full later. */
static void defer(int number, siginfo_t *info, ucontext_t *context)
{
    uint64_t bit = UINT64_C(1) << (number - 1);
    struct sigaction action;
    int saved = errno;

    sys(rt_sigprocmask, SIG_BLOCK, &bit, NULL, sizeof bit);
    sigaddset(&context->uc_sigmask, number);
    fetch_or(&self.deferred, bit);
    if (real(sigaction)(number, NULL, &action) == 0 && action.sa_handler == SIG_DFL &&
        (action.sa_flags & SA_RESETHAND)) {
        action.sa_sigaction = wrapper;
        real(sigaction)(number, &action, NULL);
    }
    long pid = sys(getpid), tid = sys(gettid);
    if (sys(rt_tgsigqueueinfo, pid, tid, number, info) < 0)
        sys(tgkill, pid, tid, number);
    errno = saved;
}

static void wrapper(int number, siginfo_t *info, void *context)
{
    if (signal_holds_lock() && info && context) {
        defer(number, info, context);
        return;
    }

    /* The handler may never return, and a close would wait for this thread to stop spinning. */
    const void *spinning_on = exchange(&self.record->spinning_on, NULL);
    const char *outer = self.handler_frame;
    self.handler_frame = __builtin_frame_address(0);
    load_acquire (&wrapped[number].run)(number, info, context);
    self.handler_frame = outer;
    store_relaxed(&self.record->spinning_on, spinning_on);
    self.last_signal = number;
    self.signals++;
    self.kernel_calls++;
}

NOINLINE void signal_deliver_deferred(void)
{
    if (signal_holds_lock())
        return;
    uint64_t bits = exchange(&self.deferred, 0);
    sys(rt_sigprocmask, SIG_UNBLOCK, &bits, NULL, sizeof bits);
}

/* A handler that jumped out left its frame's address behind. Stacks grow down. */
bool signal_in_handler(void)
{
    if (self.handler_frame && (const char *)__builtin_frame_address(0) > self.handler_frame)
        self.handler_frame = NULL;
    return self.handler_frame;
}

bool signal_restarts(void)
{
    struct sigaction action;

    return real(sigaction)(self.last_signal, NULL, &action) == 0 && (action.sa_flags & SA_RESTART);
}

int signal_action(int number, const struct sigaction *action, struct sigaction *old)
{
    if (!is_wrapped_kind(number))
        return real(sigaction)(number, action, old);

    struct wrapped before = wrapped[number];
    struct sigaction ours;

    if (action && action->sa_handler != SIG_DFL && action->sa_handler != SIG_IGN &&
        action->sa_sigaction != wrapper) {
        wrapped[number].wants_info = action->sa_flags & SA_SIGINFO;
        store_release(&wrapped[number].run, action->sa_sigaction);
        ours = *action;
        ours.sa_sigaction = wrapper;
        ours.sa_flags |= SA_SIGINFO;
        action = &ours;
    }
    if (real(sigaction)(number, action, old) < 0)
        return -1;
    if (old && before.run &&
        (old->sa_sigaction == wrapper ||
         (old->sa_handler == SIG_DFL && (old->sa_flags & SA_RESETHAND)))) {
        if (old->sa_sigaction == wrapper)
            old->sa_sigaction = before.run;
        if (!before.wants_info)
            old->sa_flags &= ~SA_SIGINFO;
    }
    return 0;
}

sighandler_t signal_adopt(int number, sighandler_t old)
{
    struct sigaction action;

    if (old == SIG_ERR || !is_wrapped_kind(number))
        return old;
    if ((void *)old == (void *)wrapper)
        old = (sighandler_t)(void *)wrapped[number].run;
    if (real(sigaction)(number, NULL, &action) == 0 && action.sa_handler != SIG_DFL &&
        action.sa_handler != SIG_IGN)
        signal_action(number, &action, NULL);
    return old;
}
