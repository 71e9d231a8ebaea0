/* Ends that share a core take turns. */
#include "common.h"

#include <sched.h>

static void receive_spinning(int fd, uint64_t offset, size_t size)
{
    WAIT_UNTIL(poll_one(fd, POLLIN, 0) || poll_one(fd, POLLIN, 0) || poll_one(fd, POLLIN, 0));
    recv_pattern(fd, offset, size);
}

static const struct {
    const char *name;
    void (*receive)(int fd, uint64_t offset, size_t size);
} readers[] = {{"blocks", recv_pattern}, {"polls", receive_spinning}};

TEST_ENDS_EACH(one_core_carries_a_stream_to_a_reader_that, readers)
{
    const size_t piece = 500;
    int fd = ends_promoted(), core = sched_getcpu(), theirs = (int)trade((uint64_t)core);
    uint64_t before = info_of(fd).sent.fast_bytes, at = 0;

    stay_on_core(is_client() ? core : theirs);
    for (bool done = false; !(trade(done) || done);) {
        for (int i = 0; i < 4000; i++, at += piece)
            (is_client() ? send_pattern : row->receive)(fd, at, piece);
        done = !fast_expected() || info_of(fd).sent.fast_bytes > before;
    }
}
