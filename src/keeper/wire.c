#include "keeper/wire.h"

#include <bpf/bpf.h>
#include <err.h>
#include <linux/capability.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/address.h"
#include "base/list.h"
#include "base/sys.h"

static_assert(INTERFACES_MAX == WIRE_DEVICES, "a device for each interface");
static_assert(WIRE_OWNER_DIED == FUTEX_OWNER_DIED, "the kernel sets it");

/* What a slot's last claim put in the maps. */
struct claim {
    uint64_t cookie;
    struct wire_key key;
};

/* One process's programs. */
struct attachment {
    struct link link;
    struct bpf_object *object;
    struct wire_shared *shared;
    int held[4 + 3 * WIRE_DEVICES + 2 * WIRE_QUEUES]; /* to close at the end; a socket first */
    unsigned held_count;
    unsigned next_device, next_queue, queue_count;
    struct claim claims[WIRE_SLOTS];
};

struct wire_interface wire_interfaces[INTERFACES_MAX];
unsigned wire_interface_count;

static struct list attachments;
static struct bpf_object *spare; /* loaded as a trial at the start, for the first process */

static int hold(struct attachment *attachment, int fd)
{
    if (fd >= 0)
        attachment->held[attachment->held_count++] = fd;
    return fd;
}

static void tell_of_change(uint32_t step)
{
    list_each (struct attachment, attachment, &attachments, link) {
        store_relaxed(&attachment->shared->ipsec, wire_has_ipsec);
        fetch_add(&attachment->shared->generation, step);
    }
}

static void *release(void *what)
{
    struct attachment *attachment = what;

    while (attachment->held_count)
        close(attachment->held[--attachment->held_count]);
    bpf_object__close(attachment->object);
    free(attachment);
    return NULL;
}

/* Each close waits for the kernel's readers, for tens of milliseconds in all, and the other
 * processes' connections must not wait with it. */
static bool release_aside(struct attachment *attachment)
{
    pthread_attr_t attributes;
    pthread_t thread;
    sigset_t all;

    sigfillset(&all);
    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setsigmask_np(&attributes, &all);
    int error = pthread_create(&thread, &attributes, release, attachment);
    pthread_attr_destroy(&attributes);
    return !error;
}

static void detach(struct keeper_client *client)
{
    struct attachment *attachment = client->state[KEEPER_WIRE];

    /* A socket that outlives the process keeps its filter, which from now on does nothing. */
    if (attachment->shared) {
        store_release(&attachment->shared->detached, true);
        munmap(attachment->shared, sizeof *attachment->shared);
    }
    list_remove(&attachments, &attachment->link);
    client->state[KEEPER_WIRE] = NULL;
    /* The next process may want a dedicated interface's queues at once. */
    if (attachment->queue_count || !release_aside(attachment))
        release(attachment);
}

static int attach(struct attachment *attachment, struct keeper_message *reply)
{
    struct bpf_object *object = attachment->object = spare ? spare : wire_load();

    spare = NULL;
    if (!object)
        return -errno;
    int *fds = reply->fds;
    fds[WIRE_FD_SHARED] = wire_map(object, ".bss");
    fds[WIRE_FD_RING] = wire_map(object, "ring");
    for (int i = WIRE_FD_DATAGRAMS; i <= WIRE_FD_STREAMS; i++) {
        fds[i] = hold(attachment, wire_packet_socket(i == WIRE_FD_STREAMS));
        if (fds[i] < 0)
            return fds[i];
    }
    fds[WIRE_FD_LOOP_V4] = hold(attachment, wire_raw_socket(AF_INET));
    fds[WIRE_FD_LOOP_V6] = hold(attachment, wire_raw_socket(AF_INET6));
    if (fds[WIRE_FD_LOOP_V4] < 0)
        return fds[WIRE_FD_LOOP_V4];
    struct wire_shared *shared =
        mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, fds[WIRE_FD_SHARED], 0);
    if (shared == MAP_FAILED)
        return -errno;
    attachment->shared = shared;
    shared->ipsec = wire_has_ipsec;

    for (unsigned i = 0; i < wire_interface_count; i++) {
        shared->devices[i] = wire_interfaces[i].device;
        for (int ingress = 0; ingress < 2; ingress++) {
            int link = wire_attach(object, wire_interfaces[i].device.ifindex, ingress);
            if (hold(attachment, link) < 0 && link != -ENODEV)
                return link;
        }
    }
    list_append(&attachments, &attachment->link);
    reply->fd_count = WIRE_OPEN_FDS - (fds[WIRE_FD_LOOP_V6] < 0);
    return 0;
}

static int open_wire(struct keeper_client *client, struct keeper_message *reply)
{
    if (wire_interface_count == 0)
        return -ENOENT;
    client->state[KEEPER_WIRE] = calloc(1, sizeof(struct attachment));
    if (!client->state[KEEPER_WIRE])
        return -ENOMEM;
    int error = attach(client->state[KEEPER_WIRE], reply);
    if (error)
        detach(client);
    return error;
}

static int give_bells(const struct attachment *attachment, struct keeper_message *reply)
{
    for (unsigned bell = 0; bell < WIRE_BELLS; bell++) {
        char name[8];
        snprintf(name, sizeof name, "bell%u", bell);
        reply->fds[reply->fd_count++] = wire_map(attachment->object, name);
    }
    return 0;
}

static int make_queue(struct attachment *attachment, struct keeper_message *reply)
{
    const struct wire_device *device = &wire_interfaces[attachment->next_device].device;
    struct wire_queue_reply *made = reply->body;
    int frames;

    if (attachment->next_queue == 0) {
        int link = hold(attachment, wire_attach_xdp(attachment->object, device->ifindex));
        if (link < 0)
            return link;
    }
    int fd = wire_queue_socket(device->ifindex, attachment->next_queue, &frames, &made->zero_copy);
    if (hold(attachment, fd) < 0)
        return fd;
    made->device = (uint8_t)attachment->next_device;
    made->index = (uint8_t)attachment->next_queue;
    attachment->queue_count++;
    reply->size = sizeof *made;
    reply->fds[reply->fd_count++] = fd;
    reply->fds[reply->fd_count++] = hold(attachment, frames);

    uint32_t place = attachment->next_device * WIRE_QUEUES + attachment->next_queue++;
    return bpf_map_update_elem(wire_map(attachment->object, "queues"), &place, &fd, BPF_ANY);
}

/* Returns -ENOENT after the last queue. Any other error leaves one device, or the rest of its
 * queues, shared. */
static int give_queue(struct attachment *attachment, struct keeper_message *reply)
{
    for (; attachment->next_device < wire_interface_count; attachment->next_device++) {
        if (!wire_interfaces[attachment->next_device].choice.dedicated ||
            attachment->queue_count == WIRE_QUEUES)
            continue;
        int error = make_queue(attachment, reply);
        if (!error)
            return 0;
        bool past_the_last = error == -EINVAL && attachment->next_queue > 0;
        attachment->next_queue = 0;
        if (!past_the_last) {
            attachment->next_device++;
            return error;
        }
    }
    return -ENOENT;
}

/* The addresses come from the socket, so a program can take only its own connections. */
static bool key_of_connection(int fd, struct wire_key *key)
{
    struct sockaddr_in6 names[2] = {0};
    socklen_t sizes[2] = {sizeof *names, sizeof *names};
    struct address local, peer;

    if (getsockname(fd, &names[0], &sizes[0]) || getpeername(fd, &names[1], &sizes[1]) ||
        !address_from_name(&names[0], sizes[0], &local) ||
        !address_from_name(&names[1], sizes[1], &peer))
        return false;
    memcpy(key->source, &peer.ip, sizeof key->source);
    memcpy(key->destination, &local.ip, sizeof key->destination);
    key->source_port = htons(peer.port);
    key->destination_port = htons(local.port);
    return true;
}

/* Releases are not reported, so a slot's entries go when it is claimed again, unless another slot
 * has made them its own. Each value begins with a name. */
static void forget(int map, const void *key, uint16_t slot)
{
    struct wire_flow value;
    if (bpf_map_lookup_elem(map, key, &value) == 0 && value.name.slot == slot)
        bpf_map_delete_elem(map, key);
}

static uint64_t namespace_of(int socket)
{
    uint64_t cookie = 0;
    sys_get_option(socket, SOL_SOCKET, SO_NETNS_COOKIE, &cookie, sizeof cookie);
    return cookie;
}

bool wire_serves(const struct keeper_client *client, int socket)
{
    const struct attachment *attachment = client->state[KEEPER_WIRE];
    return attachment && namespace_of(socket) == namespace_of(attachment->held[0]);
}

static int claim_slot(const struct keeper_client *client, const struct keeper_message *request)
{
    struct attachment *attachment = client->state[KEEPER_WIRE];
    int cookies = wire_map(attachment->object, "cookies");
    int connections = wire_map(attachment->object, "connections");
    const struct wire_name *name = request->body;

    if (request->size != sizeof *name || request->fd_count != 1 || name->slot >= WIRE_SLOTS)
        return -EINVAL;
    int fd = request->fds[0], protocol = sys_option(fd, SOL_SOCKET, SO_PROTOCOL);
    if (!wire_serves(client, fd))
        return -EXDEV;
    struct claim *claim = &attachment->claims[name->slot];
    forget(cookies, &claim->cookie, name->slot);
    forget(connections, &claim->key, name->slot);
    *claim = (struct claim){.cookie = sys_cookie(fd)};

    int error = bpf_map_update_elem(cookies, &claim->cookie, name, BPF_ANY);
    if (error)
        return error;
    if (protocol == IPPROTO_UDP)
        return (int)sys_set_option(fd, SOL_SOCKET, SO_ATTACH_BPF,
                                   wire_program(attachment->object, "on_socket"));
    if (protocol != IPPROTO_TCP || !key_of_connection(fd, &claim->key))
        return -ENOTCONN;
    return bpf_map_update_elem(connections, &claim->key, &(struct wire_flow){.name = *name},
                               BPF_ANY);
}

static int serve(struct keeper_client *client, struct keeper_message *request,
                 struct keeper_message *reply)
{
    struct attachment *attachment = client->state[KEEPER_WIRE];

    if (!attachment)
        return request->op == WIRE_OP_OPEN ? open_wire(client, reply) : -EINVAL;
    switch (request->op) {
    case WIRE_OP_BELLS:
        return give_bells(attachment, reply);
    case WIRE_OP_QUEUE:
        return give_queue(attachment, reply);
    case WIRE_OP_CLAIM:
        return claim_slot(client, request);
    default:
        return -EINVAL;
    }
}

KEEPER_SERVICE(KEEPER_WIRE, .request = serve, .gone = detach)

static void require_capabilities(void)
{
    static const struct {
        int number;
        const char *name;
    } needed[] = {
        {CAP_BPF, " CAP_BPF"}, {CAP_NET_ADMIN, " CAP_NET_ADMIN"}, {CAP_NET_RAW, " CAP_NET_RAW"}};
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct held[_LINUX_CAPABILITY_U32S_3] = {0};
    char missing[64] = "", *end = missing, path[PATH_MAX] = "";

    sys(capget, &header, held);
    for (size_t i = 0; i < COUNT_OF(needed); i++)
        if (!(held[CAP_TO_INDEX(needed[i].number)].effective & CAP_TO_MASK(needed[i].number)))
            end = stpcpy(end, needed[i].name);
    if (end == missing)
        return;
    sys(readlinkat, -1, "/proc/self/exe", path, sizeof path - 1);
    errx(1,
         "--wire needs%s. Run as root, or let one group use it:\n"
         "  sudo chgrp GROUP %s\n  sudo chmod 750 %s\n"
         "  sudo setcap cap_bpf,cap_net_admin,cap_net_raw,cap_ipc_lock,cap_net_bind_service=ep %s",
         missing, path, path, path);
}

static void check_interface(struct wire_interface *interface)
{
    const char *name = interface->choice.name;
    uint32_t program = 0;

    if (!wire_describe(name, &interface->device))
        errx(1,
             errno == ENODEV ? "there is no interface %s: `ip link` lists them"
                             : "%s does not lead to other hosts, so --wire is not for it",
             name);
    if (!interface->choice.dedicated)
        return;
    bpf_xdp_query_id((int)interface->device.ifindex, 0, &program);
    if (program)
        warnx("%s has an XDP program, and is used as shared while that stays", name);
    if (!interface->device.ethernet) {
        warnx("%s is not Ethernet, so it is used as shared", name);
        interface->choice.dedicated = false;
    }
}

void wire_check(void)
{
    require_capabilities();
    if (!wire_kernel_has_tcx())
        errx(1, "--wire needs Linux 6.6 or later, for tcx");
    libbpf_set_print(NULL);
    spare = wire_load();
    if (!spare)
        err(1, "the kernel refuses the BPF programs%s",
            errno == EPERM ? " (capabilities in a user namespace are not enough)" : "");
}

void wire_start(const char *list)
{
    struct interface_choice choices[INTERFACES_MAX];
    int count = interfaces_parse(text_of(list), choices);

    if (count < 0)
        errx(2, "\"%s\" is not a list of interfaces", list);
    wire_check();
    for (; wire_interface_count < (unsigned)count; wire_interface_count++) {
        wire_interfaces[wire_interface_count].choice = choices[wire_interface_count];
        check_interface(&wire_interfaces[wire_interface_count]);
    }
    if (!wire_follow_changes(tell_of_change))
        err(1, "cannot follow changes to the network");
}
