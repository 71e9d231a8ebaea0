/* sendmmsg() and recvmmsg() on sockets that start on the kernel. */
#include "udp.h"

#include <pthread.h>

#define BATCH 8

struct batch {
    struct mmsghdr messages[BATCH];
    struct iovec pieces[BATCH];
    uint32_t numbers[BATCH];
};

static void fill(struct batch *batch, uint32_t first)
{
    for (uint32_t i = 0; i < BATCH; i++) {
        batch->numbers[i] = first + i;
        batch->pieces[i] = (struct iovec){&batch->numbers[i], sizeof *batch->numbers};
        batch->messages[i] = (struct mmsghdr){{.msg_iov = &batch->pieces[i], .msg_iovlen = 1}, 0};
    }
}

static int connected_to(int port)
{
    int fd = udp_bound("127.0.0.1", 0);
    struct endpoint to = endpoint("127.0.0.1", port);
    OK(connect(fd, &to.any, to.size));
    return fd;
}

TEST(batches_alone_bring_a_socket_onto_its_path_in_order)
{
    int receiver = udp_bound("127.0.0.1", PORT), sender = connected_to(PORT);
    uint32_t next = 0;

    UNTIL_FAST (receiver, BATCH) {
        struct batch batch;
        fill(&batch, next);
        CHECK_EQ(sendmmsg(sender, batch.messages, BATCH, 0), BATCH);
        fill(&batch, 0);
        CHECK_EQ(recvmmsg(receiver, batch.messages, BATCH, 0, NULL), BATCH);
        for (int i = 0; i < BATCH; i++)
            CHECK_EQ(batch.numbers[i], next++);
    }
    struct shunt_info info = info_of(receiver);
    CHECK_EQ(info.received.fast_bytes + info.received.kernel_bytes,
             under_shunt() ? next * sizeof next : 0);
}

static void *draw_refusal(void *fd)
{
    await_asleep(getpid());
    send_numbered(*(int *)fd, &(struct endpoint){0}, 0, SMALL);
    return NULL;
}

TEST(batch_keeps_the_error_that_cut_it_short_for_the_next_call)
{
    int peer = udp_bound("127.0.0.1", PORT), fd = connected_to(PORT);
    struct endpoint to = endpoint("127.0.0.1", port_of(fd));
    struct batch batch;
    pthread_t thread;

    send_numbered(peer, &to, 0, SMALL);
    CHECK_EQ(poll_one(fd, POLLIN, PATIENCE_MS), POLLIN);
    OK(close(peer));
    fill(&batch, 0);
    CHECK_EQ(pthread_create(&thread, NULL, draw_refusal, &fd), 0);
    CHECK_EQ(recvmmsg(fd, batch.messages, BATCH, 0, NULL), 1);
    CHECK_EQ(pthread_join(thread, NULL), 0);
    CHECK_ERRNO(recv(fd, &(char){0}, 1, MSG_DONTWAIT), ECONNREFUSED);
}
