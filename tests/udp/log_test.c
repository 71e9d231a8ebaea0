/* The datagram log alone, under seeded schedules and hostile bytes. */
#include "proto/datagram_log.h"
#include "support/net.h"

#include <pthread.h>

#define MEMBERS 4

struct member {
    union log_cursor cursor;
    uint32_t limit;
    uint64_t taken;
};

struct model {
    struct log_writer writer;
    struct member members[MEMBERS];
    uint64_t sent;
    uint32_t highest, flags;
};

static void model_init(struct model *model, uint32_t colour, uint32_t limit)
{
    *model = (struct model){0};
    log_writer_init(&model->writer, calloc(1, LOG_SIZE), log_start(colour), limit);
    for (uint32_t i = 0; i < MEMBERS; i++)
        model->members[i] = (struct member){.cursor = model->writer.tail, .limit = limit * (i + 1)};
}

static bool propose(struct model *model, uint32_t size)
{
    char *payload = log_reserve(&model->writer, size);
    if (!payload) {
        log_forget_bounds(&model->writer, LOG_SIZE);
        for (struct member *m = model->members; m < model->members + MEMBERS; m++)
            log_bound(&model->writer, (union log_cursor){.word = load_acquire(&m->cursor.word)},
                      m->limit);
        payload = log_reserve(&model->writer, size);
    }
    if (!payload)
        return false;
    pattern_fill(payload, model->sent, size);
    model->flags = log_describe(&model->writer, size, 0, model->sent);
    log_propose(&model->writer);
    model->highest = (uint32_t)max_u64(model->highest, model->writer.tail.offset + size);
    return true;
}

static bool append(struct model *model, uint32_t size)
{
    if (!propose(model, size))
        return false;
    log_publish(&model->writer, size, model->flags);
    model->sent++;
    return true;
}

static enum log_state take(const struct model *model, struct member *member)
{
    struct log_record record;
    enum log_state state =
        log_read(model->writer.log, model->writer.start, member->cursor, &record);
    if (state == LOG_READY) {
        CHECK_EQ(record.stamp, member->taken);
        pattern_check(record.data, member->taken++, record.size);
        store_release(&member->cursor.word, record.next.word);
    }
    return state;
}

static void drain(struct model *model, int first)
{
    for (struct member *m = model->members + first; m < model->members + MEMBERS; m++) {
        while (take(model, m) == LOG_READY)
            continue;
        CHECK_EQ(m->taken, model->sent);
    }
}

static uint32_t random_size(void)
{
    static const uint32_t most[] = {1, 17, 100, 100, 100, 1500, 9000, LOG_MAX_PAYLOAD + 1};
    return (uint32_t)random() % most[random() % (random() % 8 ? 6 : 8)];
}

static const struct {
    const char *name;
    uint32_t limit;
} limits[] = {{"least", 1}, {"small", 8192}, {"usual", 212992}, {"huge", 1 << 28}};

TEST_EACH(each_member_gets_each_record_once_in_order, limits)
{
    for (unsigned seed = 1; seed <= 8; seed++) {
        struct model model;
        srandom(seed);
        model_init(&model, seed, row->limit);
        for (int step = 0; step < 8000; step++) {
            struct member *member = &model.members[random() % MEMBERS];
            long choice = random() % 64;
            if (choice == 0 && propose(&model, random_size())) {
                if (member->taken == model.sent)
                    CHECK_EQ(take(&model, member), LOG_PENDING);
                log_withdraw(&model.writer);
            } else if (choice == 1 && seed % 2) {
                drain(&model, 0);
                CHECK(append(&model, LOG_MAX_PAYLOAD)); /* an empty log refuses nothing */
            } else if (choice < 8 + 4 * seed) {
                append(&model, random_size());
            } else if (take(&model, member) == LOG_EMPTY) {
                CHECK_EQ(member->taken, model.sent);
            }
        }
        log_end(&model.writer);
        drain(&model, 0);
        CHECK_EQ(take(&model, &model.members[0]), LOG_ENDED);
        free(model.writer.log);
    }
}

TEST(a_stopped_member_holds_its_buffer_wherever_it_stops)
{
    struct model model;
    model_init(&model, 0, 212992);
    for (int round = 0; round < 300; round++) {
        for (int i = 0; i < round % 7; i++)
            CHECK(append(&model, 64));
        drain(&model, 0);
        int held = 0;
        while (append(&model, 64))
            held++;
        CHECK_EQ(held, 256); /* as in a kernel socket of that size */
        drain(&model, 0);
    }
    CHECK_LE(model.highest, 28 * 1024);
    free(model.writer.log);
}

TEST(a_lying_member_cannot_hurt_the_others)
{
    struct model model;
    srandom(1);
    model_init(&model, 3, 100000);
    for (int step = 0; step < 50000; step++) {
        model.members[0].cursor.offset = (uint32_t)random() % (2 * LOG_SIZE);
        model.members[0].cursor.charge = model.writer.tail.charge - (uint32_t)random() % 9999 + 99;
        append(&model, random_size());
        take(&model, &model.members[1 + random() % 3]);
    }
    drain(&model, 1);
    CHECK_GE(model.sent, 10000);
    free(model.writer.log);
}

TEST(a_lying_writer_cannot_point_outside_the_log)
{
    uint32_t *words = malloc(LOG_SIZE);
    int records = 0;
    srandom(1);
    for (size_t i = 0; i < LOG_SIZE / 4; i++)
        words[i] = (uint32_t)random() % (i % 4 ? UINT32_MAX : 5);
    for (uint32_t offset = 0; offset < LOG_SIZE + 64; offset += 4) {
        struct log_record record;
        if (log_read((char *)words, 0, (union log_cursor){{offset, 0}}, &record) != LOG_READY)
            continue;
        CHECK_LE(record.data + record.size - (char *)words, LOG_SIZE);
        records++;
    }
    CHECK_GE(records, 1000);
    free(words);
}

static void *read_to_the_end(void *argument)
{
    struct model *model = argument;
    for (struct member *m = model->members; m < model->members + MEMBERS; m++)
        while (take(model, m) != LOG_ENDED)
            for (struct member *other = m; other < model->members + MEMBERS; other++)
                take(model, other);
    return NULL;
}

TEST(members_may_read_while_the_writer_writes)
{
    struct model model;
    pthread_t reader;
    model_init(&model, 5, 1 << 20);
    CHECK_EQ(pthread_create(&reader, NULL, read_to_the_end, &model), 0);
    while (model.sent < 20000)
        if (!append(&model, (uint32_t)(model.sent * 7 % 200)))
            sched_yield();
    log_end(&model.writer);
    CHECK_EQ(pthread_join(reader, NULL), 0);
    drain(&model, 0);
    free(model.writer.log);
}
