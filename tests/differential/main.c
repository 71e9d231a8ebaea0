/* differential [--seed N] [--episodes N] [--calls N] [--udp] [--verbose] [LIBRARY]
 * differential ... --udp --wire eth0[:dedicated] SHUNT    sends the datagrams by the wire
 *
 * Without a library both worlds are the kernel's, which shows that the ops are deterministic. */
#include "support/test.h"
#include "worlds.h"

#include <fcntl.h>
#include <getopt.h>
#include <sys/mman.h>
#include <sys/prctl.h>

struct run run;

/* Takes timing out of loopback: nothing waits for a delayed acknowledgement, a window or a pacer.
 */
static void make_network(void)
{
    enter_private_network();
    shell("for route in 'local 127.0.0.1 dev lo' 'local ::1 dev lo metric 0'; do "
          "ip route del $route table local; "
          "ip route add $route table local quickack 1 initcwnd 1000 initrwnd 1000 congctl reno; "
          "done; cd /proc/sys/net/ipv4; echo 0 >tcp_slow_start_after_idle; "
          "echo 0 >tcp_max_tw_buckets; "
          "for limits in tcp_rmem tcp_wmem; do echo 4096 1000000 1000000 >$limits; done");
}

static void make_text(void)
{
    int file = OK(memfd_create("text", 0));
    OK(ftruncate(file, TEXT_SIZE));
    int *words = mmap(NULL, TEXT_SIZE, PROT_WRITE, MAP_SHARED, file, 0);
    unsigned seed = 1;
    for (size_t i = 0; i < TEXT_SIZE / sizeof *words; i++)
        words[i] = rand_r(&seed);
    OK(dup2(file, FD_TEXT));
    close(file);
}

int main(int argc, char **argv)
{
    static const struct option options[] = {{"seed", required_argument, NULL, 's'},
                                            {"episodes", required_argument, NULL, 'e'},
                                            {"calls", required_argument, NULL, 'c'},
                                            {"udp", no_argument, NULL, 'u'},
                                            {"wire", required_argument, NULL, 'w'},
                                            {"verbose", no_argument, NULL, 'v'},
                                            {0}};
    unsigned seed = 1, episodes = 100, calls = 1000;
    for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        CHECK(option != '?');
        if (option == 'v')
            run.verbose = true;
        else if (option == 'w')
            run.wire = optarg;
        else if (option == 'u')
            run.udp = true;
        else
            *(option == 's' ? &seed : option == 'e' ? &episodes : &calls) = strtoul(optarg, 0, 10);
    }
    run.library = argv[optind];
    make_network();
    if (run.wire)
        shell(MIRROR);
    make_text();
    OK(prctl(PR_SET_CHILD_SUBREAPER, 1));

    for (run.seed = seed; run.seed < seed + episodes; run.seed++)
        episode_run(calls);

    printf("%lu calls agree, but for %lu spare edges; %lu were woken\n", run.calls, run.spare_edges,
           run.woken);
    for (int udp = 0; udp <= run.udp; udp++) {
        printf("%s: %lu of %lu bytes took a fast path\n", udp ? "UDP" : "TCP", run.fast_bytes[udp],
               run.bytes[udp]);
        /* A tester that left everything on the kernel would prove nothing. */
        if (run.library && episodes >= (run.wire ? 8 : 50))
            CHECK_GE(run.fast_bytes[udp], run.bytes[udp] / 100);
    }
    return 0;
}
