/* Which paths this machine and user can have. A path works if all of its rows in `needs` pass. */
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/netlink.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/address.h"
#include "base/reason.h"
#include "base/settings.h"
#include "cli/command.h"
#include "cli/config.h"
#include "cli/doctor.h"
#include "cli/keeper.h"
#include "cli/preload.h"
#include "shunt.h"

#define TRIAL_MS 5000

struct need {
    enum shunt_path path;
    const char *what;
    bool (*is_met)(void);
    const char *fix;
};

static bool could_open(int fd)
{
    return fd >= 0 && close(fd) == 0;
}

static bool has_file(const char *name)
{
    char *path = preload_find(name);
    bool found = path != NULL;
    free(path);
    return found;
}

static bool has_library(void)
{
    return has_file("libshunt.so");
}

static bool has_good_settings(void)
{
    return settings_read() && config_check_rules();
}

static bool has_memfd(void)
{
    return could_open(memfd_create("shunt", MFD_CLOEXEC | MFD_ALLOW_SEALING));
}

static bool has_sock_diag(void)
{
    return could_open(socket(AF_NETLINK, SOCK_RAW, NETLINK_SOCK_DIAG));
}

static bool has_unix_sockets(void)
{
    return could_open(socket(AF_UNIX, SOCK_SEQPACKET, 0));
}

static int trial_fails(const char *cause)
{
    complain("the trial connection stayed on the kernel: %s", cause);
    return EXIT_FAILURE;
}

int doctor_trial(void)
{
    struct sockaddr_in name = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof name;
    int listener = socket(AF_INET, SOCK_STREAM, 0), client = socket(AF_INET, SOCK_STREAM, 0),
        server;
    struct shunt_info info;

    if (!shunt_present())
        return trial_fails("the library is not loaded");
    if (bind(listener, &name, size) < 0 || listen(listener, 1) < 0 ||
        getsockname(listener, &name, &size) < 0 || connect(client, &name, size) < 0 ||
        (server = accept(listener, NULL, NULL)) < 0)
        fail(EXIT_FAILURE, "cannot connect over loopback: %m");
    shunt_promote(server, 0);
    if (shunt_promote(client, TRIAL_MS) == 0 && shunt_promote(server, TRIAL_MS) == 0)
        return EXIT_SUCCESS;
    for (int reason = 0; reason < REASON_COUNT && shunt_info(client, &info) == 0; reason++)
        if (!strcmp(info.reason, reason_texts[reason].name))
            return trial_fails(reason_texts[reason].cause);
    return trial_fails("the library does not know it");
}

static bool runs_well(void (*become_trial)(void))
{
    int status = 1;

    fflush(stdout);
    pid_t child = fork();
    if (child == 0) {
        become_trial();
        _exit(EXIT_FAILURE);
    }
    return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

static void become_local_trial(void)
{
    preload_library();
    execl("/proc/self/exe", "shunt", "doctor", "--trial", NULL);
}

static bool passes_trial(void)
{
    return runs_well(become_local_trial);
}

/* This program makes system calls of its own, so it cannot wait for a clean verdict. */
static void become_rdma_trial(void)
{
    char *program = realpath("/proc/self/exe", NULL);

    if (program)
        execl(program, "shunt", "run", "--paths", "rdma", "--profile", "latency", "--", program,
              "doctor", "--trial", NULL);
    free(program);
}

static bool passes_rdma_trial(void)
{
    return runs_well(become_rdma_trial);
}

static bool has_rdma_libraries(void)
{
    return dlopen("libibverbs.so.1", RTLD_LAZY) && dlopen("librdmacm.so.1", RTLD_LAZY);
}

static bool has_connection_manager(void)
{
    return could_open(open("/dev/infiniband/rdma_cm", O_RDWR));
}

static bool has_keeper(void)
{
    return has_file(KEEPER_PROGRAM);
}

static bool has_key(void)
{
    fflush(stdout);
    return keeper_check_key();
}

static bool keeper_can_load(void)
{
    fflush(stdout);
    return keeper_check_wire();
}

/* A path's rows stand together. Those after one that fails are not tried. */
static const struct need needs[] = {
    {SHUNT_PATH_LOCAL, "libshunt.so is installed", has_library, "run make, or install Shunt again"},
    {SHUNT_PATH_LOCAL, "the settings and rules are good", has_good_settings,
     "correct what is named above"},
    {SHUNT_PATH_LOCAL, "memfd_create is allowed", has_memfd,
     "allow it in the sandbox's system-call filter"},
    {SHUNT_PATH_LOCAL, "Unix sockets are allowed", has_unix_sockets,
     "allow AF_UNIX (systemd: RestrictAddressFamilies)"},
    {SHUNT_PATH_LOCAL, "sock_diag is allowed", has_sock_diag,
     "allow AF_NETLINK (systemd: RestrictAddressFamilies), and load tcp_diag and udp_diag"},
    {SHUNT_PATH_LOCAL, "a trial connection is promoted", passes_trial,
     "bring loopback up, load tcp_diag, and see that --paths and the rules allow local"},
    {SHUNT_PATH_WIRE, "shunt-keeper is installed", has_keeper, "run make, or install Shunt again"},
    {SHUNT_PATH_WIRE, "it has the privileges, and the kernel takes its BPF programs",
     keeper_can_load, "correct what is named above"},
    {SHUNT_PATH_RDMA, "shunt-keeper is installed", has_keeper, "run make, or install Shunt again"},
    {SHUNT_PATH_RDMA, "there is an RDMA device", keeper_has_rdma_device,
     "load the adapter's driver and ib_uverbs"},
    {SHUNT_PATH_RDMA, "libibverbs and librdmacm are installed", has_rdma_libraries,
     "install them and the providers (Debian: librdmacm1 and ibverbs-providers)"},
    {SHUNT_PATH_RDMA, "the connection manager can be opened", has_connection_manager,
     "load rdma_ucm, and give this user or container /dev/infiniband"},
    {SHUNT_PATH_RDMA, "there is a key", has_key,
     "put 32 bytes of /dev/urandom in that file, copy it to each host, and let only trusted users "
     "read it"},
    {SHUNT_PATH_RDMA, "a trial connection is promoted", passes_rdma_trial,
     "give the adapter an IPv4 address, and allow 1 MiB of locked memory (ulimit -l)"},
};

bool doctor_machine(void)
{
    bool local_works = false;

    for (const struct need *need = needs, *end = needs + COUNT_OF(needs); need < end;) {
        enum shunt_path path = need->path;
        bool works = true;

        printf("%s\n", path_name(path));
        for (; need < end && need->path == path; need++) {
            if (!works)
                continue;
            works = need->is_met();
            printf("  %-4s%s\n", works ? "ok" : "NO", need->what);
            if (!works) {
                printf("      fix: ");
                print_wrapped(need->fix, 11);
            }
        }
        printf("  The %s path %s.\n", path_name(path), works ? "works" : "is not available");
        local_works |= works && path == SHUNT_PATH_LOCAL;
    }
    return local_works;
}
