#include "wait/set.h"

#include "base/real.h"
#include "proc/process.h"
#include "wait/spent.h"

#define INPUT_EVENTS (EPOLLIN | EPOLLRDNORM | EPOLLRDHUP | EPOLLPRI | EPOLLRDBAND | EPOLLONESHOT)

uint32_t set_count;

/* Both under table_lock. */
static struct pool sets = POOL_OF(struct set);
static struct pool watches = POOL_OF(struct watch);

static void before_change(struct watcher *watcher)
{
    set_lock(watch_of(watcher)->set);
    watch_unplug(watch_of(watcher));
}

static void after_change(struct watcher *watcher)
{
    struct watch *watch = watch_of(watcher);

    watch_plug(watch);
    if (watch->wanted.present && !watch->real.present)
        watch_sync(watch);
    if (watch->plugged)
        watch_wake_sleeper(watch);
    if (!watch->set->plugged)
        share_disown(&watch->set->file);
    set_unlock(watch->set);
}

static void remove_watch(struct watch *watch)
{
    struct set *set = watch->set;

    set_lock(set);
    watch_unplug(watch);
    watch_unindex(watch);
    if (!watch->sock->file.descriptors)
        entries_forget(&set->entries, watch->watcher.fd);
    list_remove(&set->members, &watch->member);
    watch->sock->watcher = NULL;
    watch->sock = NULL;
    if (!set->plugged)
        share_disown(&set->file);
    set_unlock(set);
    pool_put(&watches, watch);
}

static void evict(struct watcher *watcher)
{
    struct watch *watch = watch_of(watcher);

    set_lock(watch->set);
    watch->wanted.present = false;
    watch_sync(watch);
    set_unlock(watch->set);
}

/* A one-shot entry that fired on a path is not disabled in the real set, which would still report a
 * hang-up. So its watch stays, to hide that, for as long as the socket does; and if another process
 * may keep the socket open, the entry goes with it. */
static void drop(struct watcher *watcher)
{
    struct watch *watch = watch_of(watcher);
    const struct sock *sock = watch->sock;
    bool spent = watch->wanted.fired && watch->indexed;

    if (spent && sock->file.descriptors)
        return;
    if (spent && (sock->file.share || sock->pinned))
        evict(watcher);
    remove_watch(watch);
}

static bool hide(struct watcher *watcher)
{
    struct watch *watch = watch_of(watcher);

    if (watch->wanted.present && (watch->wanted.events & EPOLLONESHOT) &&
        (!watch->indexed || watcher->unsure))
        return false;
    if (watch->real.present)
        sys(epoll_ctl, watch->set->fd, EPOLL_CTL_DEL, watcher->fd, NULL);
    watch->real.present = false;
    return true;
}

/* Under table_lock, in a fork child. The bells and the real set are the parent's, and are left as
 * they are. Its watches stay, unplugged, to say which sockets it has. */
static void adopt(struct set *set)
{
    if (set->generation == stats.generation)
        return;

    struct list members = set->members;
    set_free_tables(set);
    memset(&set->members, 0, offsetof(struct set, serial) - offsetof(struct set, members));
    set->members = members;
    set->generation = stats.generation;
    set->file.counted = false;
    set->inherited = true;
}

/* Under table_lock. Returns the descriptor of a socket that it had, or -1 when there is none. */
static int take_member(struct set *set)
{
    while (set->members.first) {
        struct watch *watch = container_of(set->members.first, struct watch, member);
        struct sock *sock = watch->sock;
        int fd = sock->serial == watch->serial && watch->wanted.present ? sock->stats.fd : -1;

        if (set->opaque && watch->wanted.present && watch->wanted.fired)
            spent_add(set, watch);
        if (set->inherited) {
            list_remove(&set->members, &watch->member);
            pool_put(&watches, watch);
        } else {
            remove_watch(watch);
        }
        if (fd >= 0)
            return fd;
    }
    return -1;
}

static void hand_over(struct file *file, int fd, int cause)
{
    struct set *set = set_of(file);

    (void)cause;
    if (set->opaque && file->epoch == stats.generation)
        return;
    for (int member = 0; member >= 0;) {
        lock_take(&table_lock);
        member = -1;
        if (table_get(fd) == file) {
            adopt(set);
            share_join(file);
            set_count -= !set->opaque;
            set->opaque = true;
            file->epoch = stats.generation;
            member = take_member(set);
        }
        lock_release(&table_lock);

        struct sock *sock = sock_use(member);
        if (sock)
            sock_pin(sock, member, REASON_EPOLL);
    }
    share_await_owner(file->share);
}

static bool before_fork(struct file *file)
{
    struct set *set = set_of(file);

    set_lock(set);
    if (set->plugged) {
        share_own(file);
        list_each (struct watch, watch, &set->members, member)
            watch_sync(watch);
    }
    set_unlock(set);
    return true;
}

static void before_close(struct file *file, int fd)
{
    (void)file;
    (void)fd;
}

static void closed(struct file *file, int fd, bool open)
{
    struct set *set = set_of(file);

    if (file->descriptors) {
        if (set->fd == fd)
            store_relaxed(&set->fd, table_descriptor_of(file));
        return;
    }

    adopt(set);
    if (!open)
        set->fd = -1;
    while (take_member(set) >= 0)
        continue;
    spent_clear(set);
    set_lock(set);
    set->serial++;
    set_free_tables(set);
    entries_clear(&set->entries);
    set_unlock(set);
    biased_forget(&set->lock, HOLD_SET);
    set_count -= !set->opaque;
    file->counted &= !set->opaque;
    share_leave(file);
    pool_put(&sets, set);
}

static const struct file_ops set_file_ops = {before_fork, before_close, closed, hand_over};

void wait_epoll_created(int fd)
{
    process_init();
    share_watch_forks();
    table_forget(fd);
    if (!process_is_self())
        return;

    lock_take(&table_lock);
    struct set *set = pool_get(&sets);
    if (set) {
        memset(set, 0, offsetof(struct set, lock));
        set->file =
            (struct file){.ops = &set_file_ops, .epoch = stats.generation, .kind = FILE_SET};
        set->fd = fd;
        set->generation = stats.generation;
        if (table_put(fd, &set->file))
            set_count++;
        else
            pool_put(&sets, set);
    }
    lock_release(&table_lock);
}

struct set *set_use(int fd)
{
    struct file *file = table_get(fd);

    if (!file || file->kind != FILE_SET)
        return NULL;
    if (unlikely(file->epoch != stats.generation || file_is_shared(file)))
        hand_over(file, fd, REASON_EPOLL);
    return set_of(file)->opaque ? NULL : set_of(file);
}

static long control_kernel(int set_fd, int operation, int fd, struct epoll_event *event)
{
    self.kernel_calls++;
    return sys(epoll_ctl, set_fd, operation, fd, event);
}

/* Another entry is about to have this data: see entries.h. */
static void give_up_data(struct set *set, uint64_t data, const struct watch *keeper)
{
    struct watch *other = watch_find(set, data);

    if (!other || other == keeper)
        return;
    bool in_use = other->plugged && other->wanted.present;
    if (!in_use)
        watch_unplug(other);
    watch_sync(other);
    watch_unindex(other);
    if (in_use)
        watch_send_back(other, REASON_EPOLL);
}

/* An edge-triggered entry relies on the kernel for its first edge. */
static bool may_defer(const struct watch *watch, int operation, const struct epoll_event *event)
{
    if (!watch->plugged || !watch->indexed || watch->watcher.unsure || !process_is_clean())
        return false;
    if (operation == EPOLL_CTL_DEL)
        return true;
    return event->data.u64 == watch->data && !(event->events & (EPOLLEXCLUSIVE | EPOLLWAKEUP)) &&
           (event->events & (EPOLLET | EPOLLONESHOT)) != EPOLLET;
}

static bool is_lacking(const struct watch *watch)
{
    return watch->wanted.present && (!watch->real.present || watch->real.fired ||
                                     (watch->real.events & (EPOLLET | EPOLLONESHOT)) !=
                                         (watch->wanted.events & (EPOLLET | EPOLLONESHOT)) ||
                                     (watch->wanted.events & INPUT_EVENTS & ~watch->real.events));
}

static long control_watch(struct watch *watch, int operation, struct epoll_event *event)
{
    struct set *set = watch->set;
    bool removing = operation == EPOLL_CTL_DEL;
    struct interest wanted = {removing ? 0 : event->events, !removing, false};

    if (may_defer(watch, operation, event)) {
        if (watch->wanted.present == (operation == EPOLL_CTL_ADD))
            return watch->wanted.present ? -EEXIST : -ENOENT;
        watch->wanted = wanted;
        list_remove(&set->lacking, &watch->lacking);
        if (is_lacking(watch) && set->sleepers)
            watch_sync(watch);
        else if (is_lacking(watch))
            list_append(&set->lacking, &watch->lacking);
    } else {
        watch_sync(watch);
        if (!removing)
            give_up_data(set, event->data.u64, watch);
        long result = control_kernel(set->fd, operation, watch->watcher.fd, event);
        if (result < 0)
            return result;
        if (!watch->plugged || (!removing && watch->data != event->data.u64))
            watch_unindex(watch);
        watch->data = removing ? watch->data : event->data.u64;
        watch->wanted = watch->real = wanted;
        watch_plug(watch);
        if (watch->plugged)
            watch_index(watch);
        watch->watcher.unsure = false;
    }

    watch->changed_in = set->round;
    watch->watcher.registered = !removing;
    if (watch->plugged && !removing) {
        watch->reported = (struct edges){.arrivals = UINT64_MAX, .refusals = UINT64_MAX};
        watch_check_soon(watch);
        watch_wake_sleeper(watch);
    }
    return 0;
}

/* Gives the socket a watch in this set, unless it is in another or under another number. */
static void enrol(struct set *set, int set_fd, struct sock *sock, int fd)
{
    lock_take(&table_lock);
    bool current = table_get(fd) == &sock->file && table_get(set_fd) == &set->file && !set->opaque;
    if (current && sock->watcher && !watch_of(sock->watcher)->wanted.present)
        remove_watch(watch_of(sock->watcher));

    struct watch *watch = current && !sock->watcher ? pool_get(&watches) : NULL;
    if (watch) {
        *watch = (struct watch){.watcher = {.before_change = before_change,
                                            .after_change = after_change,
                                            .drop = drop,
                                            .evict = evict,
                                            .hide = hide,
                                            .set = &set->file,
                                            .fd = fd},
                                .set = set,
                                .sock = sock,
                                .serial = sock->serial};
        set_lock(set);
        list_append(&set->members, &watch->member);
        sock->watcher = &watch->watcher;
        set_unlock(set);
    }
    lock_release(&table_lock);
}

static struct watch *watch_in(const struct set *set, struct sock *sock, int fd)
{
    struct watcher *watcher = sock ? load_relaxed(&sock->watcher) : NULL;
    struct watch *watch = watcher ? watch_of(watcher) : NULL;

    return watch && watch->set == set && watch->sock == sock && watcher->fd == fd ? watch : NULL;
}

long wait_epoll_control(int set_fd, int operation, int fd, struct epoll_event *event)
{
    struct file *target = table_get(fd);
    bool removing = operation == EPOLL_CTL_DEL;

    if ((!removing && !event) ||
        (!removing && operation != EPOLL_CTL_ADD && operation != EPOLL_CTL_MOD))
        return control_kernel(set_fd, operation, fd, event);
    if (target && target->kind == FILE_SET)
        table_hand_over(fd, REASON_EPOLL);

    struct set *set = set_use(set_fd);
    struct sock *sock = sock_use(fd);
    if (sock && operation == EPOLL_CTL_ADD && (sock->hot || !sock->pinned)) {
        bool exclusive = event->events & EPOLLEXCLUSIVE;
        if (set && !exclusive && !watch_in(set, sock, fd))
            enrol(set, set_fd, sock, fd);
        if (!set || exclusive || !watch_in(set, sock, fd))
            sock_pin(sock, fd, REASON_EPOLL);
    }
    if (!set) {
        long result = control_kernel(set_fd, operation, fd, event);
        if (!result)
            spent_forget(set_fd, fd, removing ? NULL : event);
        return result;
    }

    set_lock(set);
    struct watch *watch = watch_in(set, sock, fd);
    if (!watch && !removing)
        give_up_data(set, event->data.u64, NULL);
    long result = watch ? control_watch(watch, operation, event)
                        : control_kernel(set_fd, operation, fd, event);
    if (!result && removing)
        entries_forget(&set->entries, fd);
    else if (!result)
        entries_note(&set->entries, fd, event->data.u64);
    set_unlock(set);
    return result;
}
