/* The calls that install a signal handler. */
#include "proc/signal.h"

#include "hook/hook.h"

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

HOOK int sigaction(int number, const struct sigaction *restrict action,
                   struct sigaction *restrict old)
{
    return signal_action(number, action, old);
}
HOOK_ALIAS(__sigaction, sigaction);

HOOK sighandler_t signal(int number, sighandler_t handler)
{
    return signal_adopt(number, real(signal)(number, handler));
}
HOOK_ALIAS(bsd_signal, signal);
HOOK_ALIAS(ssignal, signal);

HOOK sighandler_t sysv_signal(int number, sighandler_t handler)
{
    return signal_adopt(number, real(sysv_signal)(number, handler));
}
HOOK_ALIAS(__sysv_signal, sysv_signal);

HOOK sighandler_t sigset(int number, sighandler_t handler)
{
    return signal_adopt(number, real(sigset)(number, handler));
}
