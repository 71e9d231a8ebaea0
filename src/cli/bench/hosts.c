#include "cli/bench/hosts.h"

#include <fcntl.h>
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/interfaces.h"
#include "base/settings.h"
#include "cli/command.h"
#include "cli/keeper.h"

static int server;

static void must_work(bool worked)
{
    if (!worked)
        fail(EXIT_FAILURE, "cannot make two hosts joined by veth: that needs root and iproute2");
}

static int current_namespace(void)
{
    return open("/proc/self/ns/net", O_RDONLY | O_CLOEXEC);
}

/* The kernel may take a second to notice a carrier, unless it is asked about the link. */
static void bring_up(const char *before, const char *address)
{
    char *script = format("set -e; PATH=$PATH:/usr/sbin:/sbin; %s ip address add %s/24 dev bench0;"
                          "ip link set bench0 up; ip link show bench0 >/dev/null",
                          before, address);
    must_work(system(script) == 0);
    free(script);
}

void hosts_make(void)
{
    struct interface_choice asked[INTERFACES_MAX];
    int client = current_namespace();

    must_work(keeper_check_wire() && unshare(CLONE_NEWNET) == 0);
    server = current_namespace();
    char *cable = format("ip link add bench0 type veth peer name bench0 netns /proc/%d/fd/%d;",
                         getpid(), client);
    bring_up(cable, HOSTS_SERVER_ADDRESS);
    must_work(setns(client, CLONE_NEWNET) == 0);
    bring_up("", "10.7.0.1");
    free(cable);
    close(client);

    interfaces_parse(text_of(settings.wire), asked);
    const char *ours = asked->dedicated ? "bench0:dedicated" : "bench0";
    text_copy(text_of(ours), settings.wire, sizeof settings.wire);
    setenv("SHUNT_WIRE", ours, true);
}

void hosts_enter_server(void)
{
    must_work(setns(server, CLONE_NEWNET) == 0);
}
