#include "common.h"

long number_in(const char *path)
{
    char text[32];
    FILE *file = fopen(path, "re");

    CHECK(file && fgets(text, sizeof text, file));
    fclose(file);
    return strtol(text, NULL, 10);
}

long device_packets(void)
{
    return number_in("/sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts");
}

bool is_first_guest(void)
{
    return !strcmp(getenv("LAB_GUEST") ?: "", "1");
}

int connect_guests(int fd, int port)
{
    struct endpoint first = endpoint(getenv(is_first_guest() ? "LAB_ADDRESS" : "LAB_PEER"), port);

    if (!is_first_guest()) {
        WAIT_UNTIL(connect(fd, &first.any, first.size) == 0);
        return fd;
    }
    OK(bind(fd, &first.any, first.size));
    OK(listen(fd, 1));
    return OK(accept(fd, NULL, NULL));
}

void talk_until_reason(int fd, const char *reason)
{
    uint64_t offset = 0;

    for (uint64_t began = clock_now();; offset += 100) {
        shunt_promote(fd, 0);
        send_pattern(fd, offset, 100);
        recv_pattern(fd, offset, 100);

        struct shunt_info info = info_of(fd);
        bool right = !reason || !strcmp(info.reason, reason);
        CHECK_EQ(info.sent.fast_bytes + info.received.fast_bytes, 0);
        if (trade(right) && right)
            return;
        if (!right && clock_now() > began + PATIENCE_MS * MILLISECOND)
            CHECK_STR(info.reason, reason);
        sleep_ms(10);
    }
}

bool exchange_pattern(int fd, size_t size, void (*midway)(void))
{
    static char piece[128 * KIB];
    unsigned random = 1 + is_client();
    size_t sent = 0, received = 0;
    bool failed = false;

    while (sent < size || received < size) {
        int events =
            poll_one(fd, (sent < size ? POLLOUT : 0) | (received < size ? POLLIN : 0), PATIENCE_MS);
        size_t wanted = 1 + rand_r(&random) % (sizeof piece >> rand_r(&random) % 17);

        test_note("sent %zu, received %zu", sent, received);
        CHECK(events & (POLLIN | POLLOUT));
        if (events & POLLOUT) {
            pattern_fill(piece, sent, min_u64(wanted, size - sent));
            ssize_t done = send(fd, piece, min_u64(wanted, size - sent), MSG_DONTWAIT);
            CHECK(done > 0 || errno == EAGAIN);
            sent += done > 0 ? done : 0;
        }
        if (events & POLLIN) {
            ssize_t done = recv(fd, piece, min_u64(wanted, size - received), MSG_DONTWAIT);
            CHECK(done > 0 || (done < 0 && errno == EAGAIN));
            pattern_check(piece, received, done > 0 ? done : 0);
            received += done > 0 ? done : 0;
        }
        if (midway && received >= size / 2)
            exchange(&midway, NULL)();
        failed |= !strcmp(info_of(fd).reason, "rdma-link");
    }
    return failed;
}
