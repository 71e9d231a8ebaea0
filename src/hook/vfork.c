#include <unistd.h>

#include "hook/hook.h"
#include "hook/tail.h"
#include "proc/process.h"

TAIL_HOOK(vfork, void)
{
    process.lends_memory = true;
    return real(vfork);
}

TAIL_HOOK(__vfork, void)
{
    return before_vfork();
}
