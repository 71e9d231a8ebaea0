/* A library whose constructor runs before Shunt's. */
#include "support/net.h"

#include <pthread.h>
#include <sys/mman.h>

/* The cases may point these at fork handlers of their own. */
__attribute__((visibility("default"))) void (*early_prepare)(void), (*early_child)(void);

static void prepare(void)
{
    if (early_prepare)
        early_prepare();
}

static void child(void)
{
    if (early_child)
        early_child();
}

__attribute__((constructor)) static void start(void)
{
    pthread_atfork(prepare, NULL, child);
    /* As with a JIT, the audit can then vouch for nothing, and every send has the guard. */
    if (getenv("TEST_GUARDED"))
        CHECK(mmap(NULL, 1, PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) !=
              MAP_FAILED);
    if (!getenv("TEST_EARLY"))
        return;
    struct pair pair = tcp_pair();
    send_pattern(pair.client, 0, 10);
    recv_pattern(pair.server, 0, 10);
    _exit(42);
}
