/* frames client|server: the wire's floor. It bounces a frame as large as a 64-byte datagram's off
 * eth0's other end, with no protocol work, and prints half the median round trip in nanoseconds. */
#include <arpa/inet.h>
#include <err.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/base.h"
#include "base/clock.h"

#define TRIPS 200000
#define SLOTS 256
#define SLOT_SIZE 256

static uint64_t trips[TRIPS];

static int compare(const void *a, const void *b)
{
    return (*(const uint64_t *)a > *(const uint64_t *)b) -
           (*(const uint64_t *)a < *(const uint64_t *)b);
}

int main(int argc, char **argv)
{
    bool is_client = argc > 1 && strcmp(argv[1], "client") == 0;
    struct sockaddr_ll link = {AF_PACKET, htons(ETH_P_802_EX1), (int)if_nametoindex("eth0")};
    struct tpacket_req shape = {SLOTS * SLOT_SIZE, 1, SLOT_SIZE, SLOTS};
    unsigned char frame[ETH_HLEN + 28 + 64] = {2, [12] = ETH_P_802_EX1 >> 8, ETH_P_802_EX1 & 0xff};
    int fd = socket(AF_PACKET, SOCK_RAW, 0);

    if (setsockopt(fd, SOL_PACKET, PACKET_RX_RING, &shape, sizeof shape) ||
        bind(fd, (struct sockaddr *)&link, sizeof link))
        err(1, "cannot open eth0");
    char *ring = mmap(NULL, shape.tp_block_size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    alarm(20);
    for (int trip = 0; trip < TRIPS; trip++) {
        struct tpacket_hdr *slot = (struct tpacket_hdr *)(ring + trip % SLOTS * SLOT_SIZE);
        uint64_t began = is_client ? clock_now() : 0;

        if (is_client)
            send(fd, frame, sizeof frame, 0);
        while (!(load_acquire(&slot->tp_status) & TP_STATUS_USER))
            cpu_relax();
        memcpy(frame, (char *)slot + slot->tp_mac, sizeof frame);
        store_release(&slot->tp_status, TP_STATUS_KERNEL);
        if (is_client)
            trips[trip] = clock_now() - began;
        else
            send(fd, frame, sizeof frame, 0);
    }
    qsort(trips, TRIPS, sizeof *trips, compare);
    printf("%lu\n", trips[TRIPS / 2] / 2);
    return 0;
}
