#include "base/sys.h"
#include "wait/set.h"

#define FIRST_TABLE_SIZE 4096

static struct pool tap_pool = POOL_OF(struct tap_watches);

static uint32_t live_events(struct interest interest)
{
    return interest.fired ? EPOLLONESHOT : interest.events;
}

void watch_sync(struct watch *watch)
{
    struct interest wanted = watch->wanted, real = watch->real;
    wanted.events &= ~watch_own_events(watch);
    struct epoll_event event = {live_events(wanted), {.u64 = watch->data}};

    list_remove(&watch->set->lacking, &watch->lacking);
    if (wanted.present == real.present && (!wanted.present || event.events == live_events(real)))
        return;
    sys(epoll_ctl, watch->set->fd,
        !wanted.present ? EPOLL_CTL_DEL
        : real.present  ? EPOLL_CTL_MOD
                        : EPOLL_CTL_ADD,
        watch->watcher.fd, &event);
    watch->real = wanted;
}

static struct watch **bucket_of(const struct set *set, uint64_t data)
{
    return &set->index[data_bucket(data, set->index_size / sizeof *set->index)];
}

struct watch *watch_find(const struct set *set, uint64_t data)
{
    struct watch *watch = set->indexed ? *bucket_of(set, data) : NULL;

    while (watch && watch->data != data)
        watch = watch->next_with_hash;
    return watch;
}

static void link_in_bucket(struct watch *watch)
{
    struct watch **bucket = bucket_of(watch->set, watch->data);

    watch->next_with_hash = *bucket;
    *bucket = watch;
}

/* Without memory the chains only get longer. */
static void grow_index(struct set *set)
{
    size_t size = set->index_size ? 4 * set->index_size : FIRST_TABLE_SIZE;
    struct watch **index = pages_get(size);

    if (!index)
        return;
    if (set->index)
        pages_put(set->index, set->index_size);
    set->index = index;
    set->index_size = size;
    list_each (struct watch, watch, &set->members, member)
        if (watch->indexed)
            link_in_bucket(watch);
}

void watch_send_back(struct watch *watch, enum reason reason)
{
    watch->sock->pinned = watch->sock->pinned ?: reason;
    sock_attend_now(watch->sock);
}

void watch_index(struct watch *watch)
{
    struct set *set = watch->set;

    if (watch->indexed)
        return;
    if (set->indexed * sizeof *set->index >= set->index_size)
        grow_index(set);
    if (!set->index || watch_find(set, watch->data) ||
        entries_share(&set->entries, set->fd, watch->watcher.fd, watch->data)) {
        watch_send_back(watch, set->index ? REASON_EPOLL : REASON_RESOURCES);
        return;
    }
    link_in_bucket(watch);
    watch->indexed = true;
    set->indexed++;
}

void watch_unindex(struct watch *watch)
{
    if (!watch->indexed)
        return;

    struct watch **link = bucket_of(watch->set, watch->data);
    while (*link != watch)
        link = &(*link)->next_with_hash;
    *link = watch->next_with_hash;
    watch->indexed = false;
    watch->set->indexed--;
    watch->set->unindexed_in = watch->set->round;
}

static struct tap *find_tap(struct set *set, const struct bell *bell)
{
    for (size_t i = 0; i < set->tap_count; i++)
        if (set->taps[i].bell == bell)
            return &set->taps[i];
    return NULL;
}

static struct tap *make_tap(struct set *set, struct bell *bell)
{
    if ((set->tap_count + 1) * sizeof(struct tap) > set->tap_room) {
        size_t room = set->tap_room ? 2 * set->tap_room : FIRST_TABLE_SIZE;
        struct tap *taps = pages_get(room);
        if (!taps)
            return NULL;
        if (set->taps) {
            memcpy(taps, set->taps, set->tap_room);
            pages_put(set->taps, set->tap_room);
        }
        set->taps = taps;
        set->tap_room = room;
    }

    struct tap *tap = &set->taps[set->tap_count];
    *tap = (struct tap){.bell = bell, .watches = heap_get(&tap_pool)};
    set->tap_count += tap->watches != NULL;
    return tap->watches ? tap : NULL;
}

static void add_bell(struct watcher *watcher, struct bell_pull pull)
{
    struct watch *watch = watch_of(watcher);
    struct set *set = watch->set;
    struct tap *tap = find_tap(set, pull.bell) ?: make_tap(set, pull.bell);

    if (!tap) {
        watch_send_back(watch, REASON_RESOURCES);
        return;
    }
    tap->mask |= pull.bit;
    tap->watches->of[__builtin_ctzll(pull.bit)] = watch;
    if (set->asleep)
        fetch_or(&pull.bell->asleep, pull.bit);
}

static void remove_bell(struct watcher *watcher, struct bell_pull pull)
{
    struct set *set = watch_of(watcher)->set;
    struct tap *tap = find_tap(set, pull.bell);

    if (!tap)
        return;
    if (set->asleep) {
        fetch_and(&pull.bell->asleep, ~pull.bit);
        fetch_and(&pull.bell->soon, ~pull.bit);
    }
    tap->mask &= ~pull.bit;
    if (!tap->mask) {
        heap_put(&tap_pool, tap->watches);
        *tap = set->taps[--set->tap_count];
    }
}

static void set_armed(struct watch *watch, struct sleep_plan *plan)
{
    if (plan || watch->armed) {
        sock_lock(watch->sock, false);
        if (plan)
            sock_arm(watch->sock, plan);
        if (watch->armed)
            sock_disarm(watch->sock);
        sock_unlock(watch->sock, false);
    }
    watch->armed = plan;
}

void watch_set_ringing(struct watch *watch, bool ringing)
{
    struct sock *sock = watch->sock;
    bool all_ring = false;

    if (ringing == watch->ringing)
        return;
    sock_lock(sock, false);
    if (ringing) {
        all_ring = sock->ops->bells(sock, add_bell);
    } else {
        sock->ops->bells(sock, remove_bell);
        sock->ops->bells(sock, NULL);
    }
    sock_unlock(sock, false);
    watch->ringing = ringing;
    watch->polled = !all_ring;
    watch->streak = 0;
    watch_check_soon(watch);
}

static NOINLINE void keep_on_kernel(struct watch *watch, bool kept)
{
    watch->kept = kept;
    sock_lock(watch->sock, false);
    if (kept)
        sock_arm(watch->sock, &(struct sleep_plan){0});
    else
        sock_disarm(watch->sock);
    sock_unlock(watch->sock, false);
}

unsigned watch_ready(struct watch *watch, struct edges *edges)
{
    struct sock *sock = watch->sock;

    if (unlikely(watch->kept) && !watch->watcher.unsure)
        keep_on_kernel(watch, false);
    sock_lock(sock, false);
    unsigned found = sock->ops->ready(sock, watch->wanted.events, edges);
    /* A read since the last edge may have left the program waiting for the next. Counters that are
     * being zeroed, or have been, must never seem unchanged. */
    uint64_t zeroings = load_acquire(&stats.zeroings);
    if (edges)
        edges->news += (zeroings % 2 ? clock_now() : zeroings << 40) +
                       sock->stats.received.fast.messages + sock->stats.received.fast.eagains +
                       sock->stats.received.kernel.messages;
    sock_unlock(sock, false);
    return found;
}

/* There is no descriptor of ours in the real set to wake it with, but a socket is nearly always
 * writable. The woken thread finds an event that nobody wanted, and puts the entry right. */
static void wake_through(struct watch *watch)
{
    struct epoll_event event = {EPOLLOUT | EPOLLONESHOT, {.u64 = watch->data}};

    sys(epoll_ctl, watch->set->fd, watch->real.present ? EPOLL_CTL_MOD : EPOLL_CTL_ADD,
        watch->watcher.fd, &event);
    watch->real = (struct interest){event.events, true, false};
}

void watch_wake_sleeper(struct watch *watch)
{
    struct edges edges = watch->reported;
    bool by_edge = watch->wanted.events & EPOLLET;

    if (!watch->set->sleepers || !watch->indexed || !watch_is_active(watch) ||
        watch->watcher.unsure)
        return;
    unsigned found = watch_ready(watch, by_edge ? &edges : NULL);
    /* A sleeper must also learn of a descriptor that it should sleep on. */
    if ((watch->polled && watch->ringing && !watch->armed) ||
        (by_edge ? watch_has_edge(watch, found, &edges) : found & ~READY_ASK_KERNEL))
        wake_through(watch);
    else if (found & READY_ASK_KERNEL)
        watch_sync(watch);
}

void watch_plug(struct watch *watch)
{
    if (watch->plugged || !watch->sock->promoted || !(watch->wanted.present || watch->indexed))
        return;
    if (!watch->indexed)
        watch->watcher.unsure = watch->wanted.events & EPOLLONESHOT;
    if (watch->watcher.unsure && watch->sock->stats.kind == STATS_UDP)
        keep_on_kernel(watch, true);
    watch->plugged = true;
    if (!watch->set->plugged++)
        share_own(&watch->set->file);
    if (file_is_shared(&watch->set->file))
        watch_send_back(watch, REASON_EPOLL);
    watch_index(watch);
    watch_set_ringing(watch, true);
}

void watch_unplug(struct watch *watch)
{
    if (!watch->plugged)
        return;
    if (watch->kept)
        keep_on_kernel(watch, false);
    set_armed(watch, NULL);
    watch_set_ringing(watch, false);
    list_remove(&watch->set->to_check, &watch->to_check);
    watch->plugged = watch->polled = false;
    watch_sync(watch);
    watch->set->plugged--;
}

bool set_hear_bells(struct set *set)
{
    bool heard = false;

    for (size_t i = 0; i < set->tap_count; i++) {
        const struct tap *tap = &set->taps[i];
        uint64_t rung = load_acquire(&tap->bell->ready) & tap->mask;
        if (likely(!rung))
            continue;
        heard = true;
        fetch_and(&tap->bell->ready, ~rung);
        fence_after_atomic();
        for (; rung; rung &= rung - 1)
            watch_check_soon(tap->watches->of[__builtin_ctzll(rung)]);
    }
    return heard;
}

/* Mark before the last look at the bells. bell_ring() does the reverse. */
void set_mark_asleep(struct set *set, struct sleep_plan *plan, bool soon)
{
    list_each (struct watch, watch, &set->to_check, to_check) {
        if (plan)
            watch_set_ringing(watch, true);
        if (watch->polled)
            set_armed(watch, plan);
    }
    for (size_t i = 0; i < set->tap_count; i++) {
        const struct tap *tap = &set->taps[i];
        uint64_t were_soon = load_relaxed(&tap->bell->soon) & tap->mask;
        if (soon && were_soon != tap->mask)
            fetch_or(&tap->bell->soon, tap->mask);
        if (plan && !set->asleep)
            fetch_or(&tap->bell->asleep, tap->mask);
        else if (!plan)
            fetch_and(&tap->bell->asleep, ~tap->mask);
        if (plan && !soon && were_soon)
            fetch_and(&tap->bell->soon, ~tap->mask);
    }
    fence_after_atomic();
    set->asleep = plan;
}

void set_free_tables(struct set *set)
{
    while (set->tap_count)
        heap_put(&tap_pool, set->taps[--set->tap_count].watches);
    if (set->taps)
        pages_put(set->taps, set->tap_room);
    if (set->index)
        pages_put(set->index, set->index_size);
}
