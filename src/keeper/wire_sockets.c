/* The privileged sockets that a program sends and receives by. */
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/if_packet.h>
#include <linux/if_xdp.h>
#include <netinet/in.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/sys.h"
#include "keeper/wire.h"

#define SEND_BUFFER (8 << 20)
#define BUSY_POLL_MICROSECONDS 20

/* The kernel frees a queue a little after its last socket is closed. */
#define BIND_TRIES 20
#define BIND_PAUSE (10 * MILLISECOND)

static int give_up(int fd, long error)
{
    close(fd);
    return (int)error;
}

int wire_packet_socket(bool for_streams)
{
    /* Whoever holds the socket could bind it, so a locked filter keeps it from listening. */
    struct sock_filter nothing = BPF_STMT(BPF_RET | BPF_K, 0);
    struct sock_fprog filter = {1, &nothing};
    struct sockaddr_ll first = {.sll_family = AF_PACKET,
                                .sll_ifindex = (int)wire_interfaces[0].device.ifindex};
    int fd = (int)sys(socket, AF_PACKET, SOCK_RAW | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    long error;

    if (fd < 0)
        return fd;
    if ((error = sys(setsockopt, fd, SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof filter)) ||
        (error = sys_set_option(fd, SOL_SOCKET, SO_LOCK_FILTER, 1)) ||
        (error = sys_set_option(fd, SOL_PACKET, PACKET_VNET_HDR, 1)) ||
        (for_streams && (error = sys_set_option(fd, SOL_SOCKET, SO_SNDBUFFORCE, SEND_BUFFER))))
        return give_up(fd, error);

    /* Sends to this device then need no address. If it has gone, they fail either way. */
    sys(bind, fd, &first, sizeof first);
    return fd;
}

int wire_raw_socket(int family)
{
    return (int)sys(socket, family, SOCK_RAW | SOCK_CLOEXEC, IPPROTO_RAW);
}

static long register_frames(int fd, int frames)
{
    long memory = sys(ftruncate, frames, WIRE_FRAMES_SIZE);
    if (memory == 0)
        memory = sys(mmap, NULL, WIRE_FRAMES_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, frames, 0);
    if (memory < 0)
        return memory;

    /* The kernel pins the pages, so our own mapping can go. */
    struct xdp_umem_reg area;
    memset(&area, 0, sizeof area);
    area.addr = (uint64_t)memory;
    area.len = WIRE_FRAMES_SIZE;
    area.chunk_size = WIRE_FRAME_SIZE;
    long error = sys(setsockopt, fd, SOL_XDP, XDP_UMEM_REG, &area, sizeof area);
    sys(munmap, memory, WIRE_FRAMES_SIZE);
    return error;
}

static long bind_queue(int fd, unsigned ifindex, unsigned queue)
{
    struct sockaddr_xdp name = {.sxdp_family = AF_XDP,
                                .sxdp_flags = XDP_USE_NEED_WAKEUP,
                                .sxdp_ifindex = ifindex,
                                .sxdp_queue_id = queue};
    long error;

    for (int tries = 1; (error = sys(bind, fd, &name, sizeof name)) == -EBUSY && tries < BIND_TRIES;
         tries++)
        sys_sleep(BIND_PAUSE);
    return error;
}

int wire_queue_socket(unsigned ifindex, unsigned queue, int *frames, bool *zero_copy)
{
    int fd = (int)sys(socket, AF_XDP, SOCK_RAW | SOCK_CLOEXEC, 0);
    long error;

    if (fd < 0)
        return fd;
    *frames = (int)sys(memfd_create, "shunt-frames", MFD_CLOEXEC);
    if (*frames < 0)
        return give_up(fd, *frames);
    if ((error = register_frames(fd, *frames)) ||
        (error = sys_set_option(fd, SOL_XDP, XDP_UMEM_FILL_RING, WIRE_RECEIVE_FRAMES)) ||
        (error = sys_set_option(fd, SOL_XDP, XDP_RX_RING, WIRE_RECEIVE_FRAMES)) ||
        (error = sys_set_option(fd, SOL_XDP, XDP_UMEM_COMPLETION_RING, WIRE_SEND_FRAMES)) ||
        (error = sys_set_option(fd, SOL_XDP, XDP_TX_RING, WIRE_SEND_FRAMES)) ||
        (error = bind_queue(fd, ifindex, queue))) {
        close(*frames);
        return give_up(fd, error);
    }
    *zero_copy = sys_option(fd, SOL_XDP, XDP_OPTIONS) & XDP_OPTIONS_ZEROCOPY;
    if (*zero_copy) {
        sys_set_option(fd, SOL_SOCKET, SO_PREFER_BUSY_POLL, 1);
        sys_set_option(fd, SOL_SOCKET, SO_BUSY_POLL, BUSY_POLL_MICROSECONDS);
    }
    return fd;
}
