/* Why a socket is on the kernel: a name, the cause in plain words, and what would change it. */
#pragma once

#define REASONS(X)                                                                                 \
    X(NONE, "", "", "")                                                                            \
    X(COLD, "cold", "it has carried too little traffic",                                           \
      "more traffic, or a lower --promote-after")                                                  \
    X(LISTENER, "listener", "it only accepts connections",                                         \
      "nothing: they are promoted one by one")                                                     \
    X(MEETING, "meeting", "it is looking for its peer", "a moment's wait")                         \
    X(PEER_PLAIN, "peer-plain", "the peer has not offered a lane", "run the peer under Shunt")     \
    X(PEER_REMOTE, "peer-remote", "the peer is not in this network namespace, or is behind NAT",   \
      "--wire or --rdma")                                                                          \
    X(PEER_VERSION, "peer-version", "the peer runs another version of Shunt",                      \
      "use one version at both ends")                                                              \
    X(PEER_USER, "peer-user", "the process that answered does not own the peer's socket",          \
      "have the peer change user before it makes or accepts the socket")                           \
    X(PEER_LEFT, "peer-left", "the peer went back to the kernel, closed or died",                  \
      "see the reason at the peer")                                                                \
    X(PEER_BROKE, "peer-broke", "the peer broke the protocol", "a new connection")                 \
    X(PATHS, "paths", "no allowed path can carry it", "allow more with --paths")                   \
    X(RULE, "rule", "a rule keeps it on the kernel", "change the rule: see shunt config")          \
    X(OFF, "off", "Shunt was switched off for this process", "shunt on PID")                       \
    X(SHARED, "shared", "two processes use it", "close it in one of them")                         \
    X(HANDED, "handed-over", "it was given to another program, by SCM_RIGHTS or a spawn",          \
      "nothing: that program may use it unseen")                                                   \
    X(INHERITED, "inherited", "another program has inherited it by exec",                          \
      "set close-on-exec if that program does not need it")                                        \
    X(STDIO, "stdio", "stdio can reach it", "use read and write, on a descriptor above 2")         \
    X(UNSEEN, "unseen-calls", "the program reaches it by calls that Shunt cannot see",             \
      "use libc's socket calls")                                                                   \
    X(CALL, "call", "the program spliced from it, or used another call that needs the kernel",     \
      "use plain sends and receives")                                                              \
    X(NO_GAIN, "no-gain", "the kernel was carrying all that it sent anyway",                       \
      "plain sends, and a core for each end")                                                      \
    X(OPTION, "option", "it has an option that only the kernel honours",                           \
      "do without it: docs/differences.md lists them")                                             \
    X(EPOLL, "epoll", "it is in two epoll sets, or in a nested or exclusive one",                  \
      "keep it in one plain set")                                                                  \
    X(SHUTDOWN, "shutdown", "it was shut down or reset", "a new connection")                       \
    X(SANDBOX, "sandbox", "the program installed a seccomp filter", "run it without the filter")   \
    X(QUIESCED, "quiesced", "the process changed its user, privileges or namespaces",              \
      "more traffic")                                                                              \
    X(KEEPER, "keeper", "there is no keeper for it in this network namespace",                     \
      "start the program with shunt run")                                                          \
    X(OFF_WIRE, "off-wire", "its traffic has not used an interface that --wire names",             \
      "name that interface")                                                                       \
    X(WIRE_FULL, "wire-full", "the interface or the process can take no more wire users",          \
      "at most 63 processes an interface, and 4096 sockets a process")                             \
    X(TERMS, "tcp-terms", "its handshake agreed on ECN or microsecond timestamps, or not on SACK", \
      "net.ipv4.tcp_ecn=2 and net.ipv4.tcp_sack=1 at both ends")                                   \
    X(TRACKED, "tracked", "NAT or strict connection tracking applies to it",                       \
      "net.netfilter.nf_conntrack_tcp_be_liberal=1, and no NAT on this host")                      \
    X(LOW_PORT, "low-port", "the keeper could not give it its privileged port again",              \
      "give the keeper CAP_NET_BIND_SERVICE")                                                      \
    X(ROUTE, "route", "its link or the firewall has changed, or its route is in doubt",            \
      "more traffic")                                                                              \
    X(SILENT, "silent", "the peer has stopped acknowledging, or its window stays shut",            \
      "more traffic, once the peer answers")                                                       \
    X(RDMA_PEER, "rdma-peer", "the peer has not answered over RDMA", "run the peer with --rdma")   \
    X(RDMA_KEY, "rdma-key", "the rdma path has no key", "see shunt doctor")                        \
    X(RDMA_PROOF, "rdma-proof",                                                                    \
      "whoever answered over RDMA has another key, or has seen other first bytes",                 \
      "give both hosts one key; begin with plain sends, from one process, and without NAT")        \
    X(RDMA_SIDE, "rdma-side", "the two keepers cannot reach each other by TCP",                    \
      "let the two hosts connect to each other's ephemeral ports")                                 \
    X(RDMA_KEEPER, "rdma-keeper", "the rdma path has no keeper",                                   \
      "start the program with shunt run --rdma")                                                   \
    X(RDMA_LIBRARY, "rdma-library", "libibverbs or librdmacm is missing",                          \
      "install rdma-core's libraries and providers")                                               \
    X(RDMA_DEVICE, "rdma-device", "no usable InfiniBand or RoCE device has its address",           \
      "use the adapter's address: see shunt doctor")                                               \
    X(RDMA_MEMORY, "rdma-memory", "its rings could not be locked in memory",                       \
      "raise ulimit -l by 512 KiB a stream")                                                       \
    X(RDMA_FULL, "rdma-full", "the device, or this process, has no more RDMA queues",              \
      "fewer hot streams")                                                                         \
    X(RDMA_LINK, "rdma-link", "the RDMA link failed", "more traffic, once the link is back")       \
    X(RDMA_STALLED, "rdma-stalled", "the peer left a full ring unread for a second",               \
      "more traffic")                                                                              \
    X(RESOURCES, "resources", "memory, descriptors or threads ran out", "raise the limit")

enum reason {
#define X(id, name, cause, remedy) REASON_##id,
    REASONS(X)
#undef X
    REASON_COUNT
};

struct reason_text {
    const char *name, *cause, *remedy;
};

extern const struct reason_text reason_texts[REASON_COUNT];
