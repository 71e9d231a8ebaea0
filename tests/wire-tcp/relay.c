/* relay PORT PORT LOSS REORDER COPY DELAY: joins two interfaces by a faulty link, for kernels
 * without netem. Three faults are in thousandths of the frames, and the delay each way is in
 * microseconds. It returns once it is ready, and goes on until an interface goes or time runs out.
 */
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <net/if.h>

#include "support/net.h"

#define LIFETIME_SECONDS 600
#define REORDER_DELAY (300 * MICROSECOND)
#define BUFFER_SIZE (32 << 20)

struct frame {
    struct frame *next;
    uint64_t due;
    int to;
    size_t size;
    char bytes[];
};

/* The second has the frames that are overtaken. */
static struct {
    struct frame *first, *last;
} lines[2];

static long loss, reorder, copy, delay;

static bool chance(long thousandths)
{
    return lrand48() % 1000 < thousandths;
}

static int open_port(const char *name)
{
    struct sockaddr_ll port = {AF_PACKET, htons(ETH_P_ALL), .sll_ifindex = if_nametoindex(name)};
    int fd = OK(socket(AF_PACKET, SOCK_RAW | SOCK_NONBLOCK, 0));

    CHECK(port.sll_ifindex);
    /* With its header a frame keeps its unfinished checksum. */
    set_option(fd, SOL_PACKET, PACKET_VNET_HDR, 1);
    set_option(fd, SOL_PACKET, PACKET_IGNORE_OUTGOING, 1);
    set_option(fd, SOL_SOCKET, SO_RCVBUFFORCE, BUFFER_SIZE);
    set_option(fd, SOL_SOCKET, SO_SNDBUFFORCE, BUFFER_SIZE);
    OK(bind(fd, (struct sockaddr *)&port, sizeof port));
    return fd;
}

static void enqueue(const char *bytes, size_t size, int to)
{
    struct frame *frame = malloc(sizeof *frame + size);
    bool late = chance(reorder);

    CHECK(frame);
    *frame =
        (struct frame){NULL, clock_now() + delay * MICROSECOND + late * REORDER_DELAY, to, size};
    memcpy(frame->bytes, bytes, size);
    *(lines[late].first ? &lines[late].last->next : &lines[late].first) = frame;
    lines[late].last = frame;
}

static void take(int from, int to)
{
    static char bytes[70000];
    ssize_t size;

    for (int i = 0; i < 64 && (size = recv(from, bytes, sizeof bytes, 0)) > 0; i++)
        for (int copies = chance(loss) ? 0 : 1 + chance(copy); copies; copies--)
            enqueue(bytes, size, to);
    if (size < 0 && errno != EAGAIN)
        exit(0);
}

/* Returns the time until the next frame is due. */
static uint64_t give(void)
{
    uint64_t now = clock_now(), wait = SECOND;

    for (size_t i = 0; i < COUNT_OF(lines); i++) {
        for (struct frame *frame; (frame = lines[i].first) && frame->due <= now; free(frame)) {
            send(frame->to, frame->bytes, frame->size, 0);
            lines[i].first = frame->next;
        }
        if (lines[i].first)
            wait = min_u64(wait, lines[i].first->due - now);
    }
    return wait;
}

int main(int count, char **words)
{
    CHECK_EQ(count, 7);
    struct pollfd ports[] = {{open_port(words[1]), POLLIN, 0}, {open_port(words[2]), POLLIN, 0}};
    long *numbers[] = {&loss, &reorder, &copy, &delay};

    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        *numbers[i] = strtol(words[3 + i], NULL, 10);
    if (OK(fork()))
        return 0;
    closefrom(ports[1].fd + 1);
    alarm(LIFETIME_SECONDS);
    srand48(1);
    for (;;) {
        struct timespec wait = clock_to_timespec(give());
        ppoll(ports, COUNT_OF(ports), &wait, NULL);
        for (int i = 0; i < 2; i++)
            if (ports[i].revents)
                take(ports[i].fd, ports[!i].fd);
    }
}
