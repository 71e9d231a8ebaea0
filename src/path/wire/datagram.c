/* The wire path for datagrams.
 *
 * As on a lane, nobody sleeps here: a reader that is about to sleep unsteers its tap, or marks its
 * bell, and BPF then leaves datagrams to the real socket. BPF counts those, and each letter carries
 * the count, so the two queues merge in the order of arrival. */
#include <poll.h>

#include "base/sys.h"
#include "control/rules.h"
#include "path/wire/inbox.h"
#include "path/wire/routes.h"
#include "path/wire/state.h"
#include "path/wire/write_back.h"
#include "proc/process.h"

/* For this long after it turns hot, a socket is checked at every tick for traffic on the wire. */
#define EAGER_FOR SECOND

#define MOST_TRIES 64
#define TRIM_EVERY (5 * SECOND)

static_assert(sizeof(struct wire_set_bell) == sizeof(struct bell) &&
                  offsetof(struct wire_set_bell, asleep) == offsetof(struct bell, asleep),
              "BPF rings a struct bell");

struct reply_address {
    uint32_t source, ours;
};

struct wire_datagrams {
    struct datagram_flow flow;
    const struct datagram_socket *socket;
    struct wire_tap tap;
    struct inbox *inbox;
    uint64_t opened, trimmed;
    int fd;        /* as of the last tick */
    bool finished; /* it was refused, or has retreated */
    bool forked;   /* it has not been read since a fork, and is unsteered until it is */

    /* Under wire_lock. */
    uint32_t limit;
    uint64_t arrivals;

    /* Under the receiving lock. */
    struct datagram_route route; /* these four are of the letter last peeked */
    uint64_t position;
    uint32_t size, passed;
    bool counting;        /* `kernel_base` is known */
    uint32_t kernel_base; /* added to the socket's kernel_reads, gives BPF's count of those */
    uint32_t passed_seen, generation_seen;
    uint32_t reads_seen, tries;
    bool started, armed, rings;
    bool receives; /* the rules allow it */
    uint32_t replies_generation;
    struct reply_address replies[8];

    struct routes routes;
};

static struct pool pool = POOL_OF(struct wire_datagrams);

static struct wire_datagrams *of(struct datagram_flow *flow)
{
    return container_of(flow, struct wire_datagrams, flow);
}

static uint64_t stamp_of(const struct wire_frame *frame)
{
    if (likely(!frame->arrival))
        return clock_read(CLOCK_REALTIME_COARSE);
    uint64_t leap = clock_read(CLOCK_TAI) + SECOND / 2 - datagram_now();
    return frame->arrival - leap / SECOND * SECOND;
}

static void deliver(struct wire_tap *tap, const struct wire_frame *frame)
{
    struct wire_datagrams *me = container_of(tap, struct wire_datagrams, tap);
    const struct packet *packet = &frame->packet;
    struct letter letter = {
        .route = {packet->source,
                  packet->destination,
                  (uint32_t)frame->ifindex,
                  {packet->destination.ip.s6_addr32[3]}},
        .stamp = stamp_of(frame),
        .size = packet->payload_size,
        .passed = frame->passed,
    };

    store_relaxed(&me->flow.diverted, me->flow.diverted + frame->diverted);
    if (inbox_put(me->inbox, me->limit, &letter, packet->transport + UDP_HEADER_SIZE))
        store_release(&me->arrivals, me->arrivals + 1);
    else
        store_relaxed(&me->flow.drops, me->flow.drops + 1);
}

static void learned(struct wire_tap *tap, const struct wire_route *route, const struct packet *sent)
{
    routes_learn(&container_of(tap, struct wire_datagrams, tap)->routes, route, sent);
}

static const struct wire_tap_ops tap_ops = {.deliver = deliver, .learned = learned};

static bool rules_allow(const struct datagram_socket *socket, enum role role,
                        const struct address *local, const struct address *remote)
{
    unsigned roles = role | (socket->peer.port ? ROLE_UDP_CONNECT : 0);

    return rules_paths(roles, local, remote) & 1U << SHUNT_PATH_WIRE;
}

/* A tap takes all of a socket's datagrams or none, so one group that is ruled out decides. */
static bool may_receive(const struct datagram_socket *socket)
{
    for (const struct stats_group *group = socket->groups; group; group = group->next)
        if (!rules_allow(socket, ROLE_UDP_RECEIVER,
                         &(struct address){.ip = group->ip, .port = socket->local.port},
                         &socket->peer))
            return false;
    return socket->groups || rules_allow(socket, ROLE_UDP_RECEIVER, &socket->local, &socket->peer);
}

static void steer(struct wire_datagrams *me)
{
    if (me->started && me->receives && !me->armed)
        wire_steer(&me->tap);
    else
        wire_unsteer(&me->tap);
}

static struct datagram_flow *open_flow(const struct datagram_socket *socket, int fd)
{
    (void)fd;
    if (address_is_loopback(&socket->local))
        return NULL;
    struct wire_datagrams *me = heap_get(&pool);
    if (!me)
        return NULL;
    me->flow = (struct datagram_flow){.path = &wire_datagram_path, .reason = REASON_MEETING};
    me->socket = socket;
    me->tap.ops = &tap_ops;
    if (!process_may_have_calls())
        wire_open(false);
    me->opened = clock_now();
    socket->notify(socket->owner);
    return &me->flow;
}

static void changed(struct datagram_flow *flow, int fd, const struct in6_addr *group)
{
    struct wire_datagrams *me = of(flow);
    struct wire_slot *slot = me->tap.slot;

    me->receives = may_receive(me->socket);
    steer(me);
    if (!slot || group)
        return;
    routes_forget(&me->routes);
    store_relaxed(&slot->stamps, me->socket->stamps);
    store_relaxed(&slot->sole, !sys_option(fd, SOL_SOCKET, SO_REUSEADDR) &&
                                   !sys_option(fd, SOL_SOCKET, SO_REUSEPORT));
    fetch_add(&slot->epoch, 1);

    /* What has already arrived was under the old limit. */
    wire_pump();
    lock_take(&wire_lock);
    me->limit = me->socket->receive_limit;
    me->inbox = inbox_fit(me->inbox, me->limit);
    lock_release(&wire_lock);
}

static bool send_datagram(struct datagram_flow *flow, int fd, const struct datagram_name *to,
                          struct iov_cursor data, size_t size)
{
    struct wire_datagrams *me = of(flow);

    (void)fd;
    return me->tap.slot && routes_send(&me->routes, &me->tap, to, data, size);
}

static void sent_kernel(struct datagram_flow *flow, int fd, const struct datagram_name *to,
                        long result)
{
    struct wire_datagrams *me = of(flow);

    (void)result;
    if (!me->routes.learning)
        return;
    routes_sent_kernel(&me->routes, &me->tap, fd, to,
                       rules_allow(me->socket, ROLE_UDP_SENDER, &me->socket->local, &to->address));
    if (me->routes.table && !flow->carries)
        me->socket->notify(me->socket->owner);
}

/* For a group's datagram, IP_PKTINFO names the address that an answer would come from. */
static uint32_t reply_address(struct wire_datagrams *me, uint32_t source)
{
    struct reply_address *known = &me->replies[ntohl(source) % COUNT_OF(me->replies)];

    if (me->tap.slot && me->replies_generation != wire_generation()) {
        me->replies_generation = wire_generation();
        memset(me->replies, 0, sizeof me->replies);
    }
    if (known->source != source) {
        struct sockaddr_in name = {AF_INET, htons(1), {source}, {0}};
        socklen_t size = sizeof name;
        long probe = sys(socket, AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
        bool found = !sys(connect, probe, &name, size) && !sys(getsockname, probe, &name, &size);
        sys(close, probe);
        *known = (struct reply_address){source, found ? name.sin_addr.s_addr : 0};
    }
    return known->ours;
}

static bool has_moved(uint32_t *seen, uint32_t now)
{
    if (likely(*seen == now))
        return false;
    *seen = now;
    return true;
}

/* What the kernel held before the claim was not counted, so the merge is exact only once it has
 * been seen empty. */
static void count_if_empty(struct wire_datagrams *me)
{
    uint32_t passed = load_acquire(&me->tap.slot->passed);

    if (me->counting)
        return;
    me->kernel_base = passed - me->socket->kernel_reads;
    me->counting = !sys_ready(me->fd, POLLIN) && passed == load_acquire(&me->tap.slot->passed) &&
                   sys_cookie(me->fd) == me->tap.cookie;
}

/* A wait that began before the promotion sleeps in the kernel unarmed, so one more datagram has to
 * come that way. A reader that is too far behind ever to empty the kernel starts all the same. */
static NOINLINE void try_to_start(struct wire_datagrams *me)
{
    if (!me->flow.carries || !has_moved(&me->reads_seen, me->socket->kernel_reads))
        return;
    count_if_empty(me);
    me->started = me->counting || ++me->tries > MOST_TRIES;
    steer(me);
}

/* Returns whether BPF has left a datagram to the kernel since the last call. */
static bool kernel_got_more(struct wire_datagrams *me)
{
    uint32_t passed = load_acquire(&me->tap.slot->passed), base = passed - me->socket->kernel_reads;

    /* One that was still on its way when the kernel seemed empty has been counted twice. */
    if (unlikely((int32_t)(base - me->kernel_base) < 0))
        me->kernel_base = base;
    return has_moved(&me->passed_seen, passed);
}

/* A bell is rung before the packet is copied, and not again. */
static void catch_up(struct wire_datagrams *me)
{
    if (me->rings)
        wire_catch_up(&me->tap);
    else
        wire_pump();
}

static enum datagram_look peek(struct datagram_flow *flow, struct datagram *datagram)
{
    struct wire_datagrams *me = of(flow);

    if (!me->inbox)
        return DATAGRAM_NONE;

    if (unlikely(load_relaxed(&me->forked)) && exchange(&me->forked, false))
        steer(me);
    /* An ICMP error moves the generation on. */
    if (me->tap.slot && has_moved(&me->generation_seen, wire_generation()))
        flow->suspects_error = true;
    const struct letter *letter = inbox_peek(me->inbox, &me->position);
    if (!letter && me->tap.slot) {
        if (unlikely(!me->started))
            try_to_start(me);
        catch_up(me);
        letter = inbox_peek(me->inbox, &me->position);
        if (!letter && kernel_got_more(me))
            return DATAGRAM_IN_KERNEL;
    }
    if (!letter)
        return DATAGRAM_NONE;

    me->size = letter->size;
    me->passed = letter->passed;
    int32_t ahead = (int32_t)(me->passed - me->kernel_base - me->socket->kernel_reads);
    *datagram = (struct datagram){letter->data, &letter->route, letter->stamp, me->size,
                                  .after_kernel = !me->counting || ahead > 0};
    if (me->socket->packet_info && !self.is_library && address_is_ipv4(&letter->route.source) &&
        address_is_multicast(&letter->route.destination)) {
        me->route = letter->route;
        me->route.specific.s_addr = reply_address(me, me->route.source.ip.s6_addr32[3]);
        datagram->route = &me->route;
    }
    return DATAGRAM_FOUND;
}

static bool consume(struct datagram_flow *flow, bool lend)
{
    struct wire_datagrams *me = of(flow);
    uint32_t base = me->passed - me->socket->kernel_reads;

    /* The kernel has given all that it had before this one; any that are missing it has dropped. */
    (void)lend;
    if (!me->counting || (int32_t)(base - me->kernel_base) > 0)
        me->kernel_base = base;
    me->counting = true;
    return inbox_take(me->inbox, me->position, me->size);
}

static uint64_t arrivals(struct datagram_flow *flow)
{
    catch_up(of(flow));
    return load_acquire(&of(flow)->arrivals);
}

static void arm(struct datagram_flow *flow, struct sleep_plan *plan)
{
    of(flow)->armed = plan != NULL;
    steer(of(flow));
}

static bool bells(struct datagram_flow *flow, void (*visit)(void *context, struct bell_pull pull),
                  void *context)
{
    struct wire_datagrams *me = of(flow);

    me->rings = visit && me->tap.slot;
    if (!me->tap.slot)
        return true;
    store_relaxed(&me->tap.slot->rings, me->rings);
    full_fence();
    if (visit)
        visit(context,
              (struct bell_pull){(struct bell *)&wire.shared->set_bells[me->tap.index / 64],
                                 UINT64_C(1) << me->tap.index % 64});
    return true;
}

static bool uses_wire(const struct wire_datagrams *me)
{
    return (me->receives && load_relaxed(&me->tap.slot->heard)) ||
           load_relaxed(&me->routes.allowed);
}

static enum reason why_unused(const struct wire_datagrams *me)
{
    return load_relaxed(&me->tap.slot->heard) || load_relaxed(&me->routes.table) ? REASON_RULE
                                                                                 : REASON_OFF_WIRE;
}

static bool due(struct datagram_flow *flow, uint64_t now, bool *again)
{
    struct wire_datagrams *me = of(flow);

    wire_pump();
    if (me->finished)
        return false;
    if (me->inbox && now > me->trimmed + TRIM_EVERY) {
        me->trimmed = now;
        lock_take(&wire_lock);
        inbox_trim(me->inbox);
        lock_release(&wire_lock);
    }
    *again |= !flow->carries && now < me->opened + EAGER_FOR;
    if (!process_is_clean())
        return process_may_have_calls();
    return !me->tap.slot || (!flow->carries && (uses_wire(me) || flow->reason != why_unused(me)));
}

static void finish(struct wire_datagrams *me, int fd)
{
    if (me->tap.slot && fd >= 0)
        sys_set_option(fd, SOL_SOCKET, SO_DETACH_BPF, 0);
    wire_release(&me->tap);
    routes_forget(&me->routes);
    me->finished = true;
}

static enum reason claim(struct wire_datagrams *me, int fd)
{
    me->inbox = inbox_fit(me->inbox, me->socket->receive_limit);
    enum reason reason = me->inbox ? wire_claim(&me->tap, fd) : REASON_RESOURCES;

    changed(&me->flow, fd, NULL);
    return reason;
}

static void tick(struct datagram_flow *flow, int fd, uint64_t now)
{
    struct wire_datagrams *me = of(flow);
    enum reason refusal = REASON_NONE;

    (void)now;
    me->fd = fd;
    if (me->finished || process_awaits_verdict())
        return;
    if (!process_is_clean())
        refusal = REASON_UNSEEN;
    else if (!me->tap.slot)
        refusal = claim(me, fd);

    /* Letters that are left are still to be read, so a flow that carried goes on doing so. */
    if (refusal) {
        finish(me, fd);
    } else if (!flow->carries) {
        count_if_empty(me);
        flow->carries = uses_wire(me);
        me->reads_seen = me->socket->kernel_reads;
    }
    flow->reason = refusal ? refusal : flow->carries ? REASON_NONE : why_unused(me);
}

/* Whether the real socket may hold a datagram that is newer than one of our letters. */
static bool kernel_has_newer(struct wire_datagrams *me, int fd)
{
    const struct letter *oldest = inbox_peek(me->inbox, &me->position);

    if (!oldest || (me->tap.slot && oldest->passed == load_acquire(&me->tap.slot->passed)))
        return false;
    return sys_ready(fd, POLLIN) & POLLIN;
}

static bool keeps_order(struct datagram_flow *flow, int fd)
{
    struct wire_datagrams *me = of(flow);

    wire_catch_up(&me->tap);
    return me->inbox && (!kernel_has_newer(me, fd) || write_back_can_merge(me->socket, fd));
}

/* A fork child has yet to get the means to send. */
static bool give_letters(struct wire_datagrams *me, int fd, bool merge)
{
    if (!inbox_peek(me->inbox, &me->position))
        return true;
    if (!wire.shared && (!process_is_self() || wire_open(false)))
        return false;
    uint32_t given =
        write_back(me->inbox, me->socket, fd, merge, me->kernel_base + me->socket->kernel_reads);
    me->kernel_base -= given;
    return given;
}

/* The tap stays steered until a moment when all is given, so that nothing new overtakes. */
static void hand_over(struct wire_datagrams *me, int fd)
{
    if (me->started && me->receives)
        wire_steer(&me->tap);
    wire_catch_up(&me->tap);
    bool merge = me->counting && kernel_has_newer(me, fd) && write_back_can_merge(me->socket, fd);
    for (int round = 0; round < MOST_TRIES; round++) {
        uint64_t mark = wire_catch_up(&me->tap);
        if (!give_letters(me, fd, merge && !round) || wire_unsteer_at(&me->tap, mark))
            break;
    }
    wire_unsteer(&me->tap);
    give_letters(me, fd, false);
}

static enum retreat_result retreat(struct datagram_flow *flow, int fd, bool handing)
{
    struct wire_datagrams *me = of(flow);

    if (me->inbox && handing)
        hand_over(me, fd);
    finish(me, fd);
    return me->inbox && inbox_peek(me->inbox, &me->position) ? RETREAT_STRANDED : RETREAT_DONE;
}

/* The ring dies with this process, which may leave the socket to its child. */
static void before_fork(struct datagram_flow *flow)
{
    wire_unsteer(&of(flow)->tap);
    store_release(&of(flow)->forked, true);
}

/* The tap and the filter stay the parent's. */
static void inherit(struct datagram_flow *flow)
{
    finish(of(flow), -1);
}

static void close_flow(struct datagram_flow *flow, int fd, bool shared)
{
    struct wire_datagrams *me = of(flow);

    finish(me, shared ? fd : -1);
    inbox_free(me->inbox);
    heap_put(&pool, me);
}

const struct datagram_path wire_datagram_path = {
    .id = SHUNT_PATH_WIRE,
    .open = open_flow,
    .changed = changed,
    .send = send_datagram,
    .sent_kernel = sent_kernel,
    .peek = peek,
    .consume = consume,
    .arrivals = arrivals,
    .arm = arm,
    .bells = bells,
    .due = due,
    .tick = tick,
    .keeps_order = keeps_order,
    .before_fork = before_fork,
    .retreat = retreat,
    .inherit = inherit,
    .close = close_flow,
};
