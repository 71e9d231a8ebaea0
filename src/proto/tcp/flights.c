/* The sender's scoreboard: a sorted array of flights, cut where a SACK or a retransmission ends.
 * It never fills for good: new data joins the last flight, and a timeout makes all of them one. */
#include "proto/tcp/parts.h"

static uint32_t flight_count(const struct tcp *tcp)
{
    return tcp->send.last - tcp->send.first;
}

/* Makes room for `more` flights after the last. */
static bool reserve(struct tcp *tcp, uint32_t more)
{
    struct tcp_sender *send = &tcp->send;

    if (unlikely(send->last + more > TCP_FLIGHTS_MAX)) {
        memmove(tcp->flights, tcp->flights + send->first, flight_count(tcp) * sizeof *tcp->flights);
        send->last -= send->first;
        send->first = 0;
    }
    return send->last + more <= TCP_FLIGHTS_MAX;
}

void flights_append(struct tcp *tcp, uint32_t size, uint64_t now)
{
    struct tcp_sender *send = &tcp->send;
    struct tcp_flight flight = {.start = send->next, .sent_at = now, .size = size};

    send->next += size;
    /* Half of the array is kept for cuts. */
    if (unlikely(flight_count(tcp) >= TCP_FLIGHTS_MAX / 2)) {
        struct tcp_flight *last = &tcp->flights[send->last - 1];
        if (!(last->sacked || last->lost) || !reserve(tcp, 1)) {
            flights_mark(tcp, last, false, false);
            last->size += size;
            last->sent_at = now;
            last->resent = true; /* its time is right for its last bytes only */
            return;
        }
    }
    reserve(tcp, 1);
    tcp->flights[send->last++] = flight;
}

/* Returns the flight that starts at `position`, after cutting the one that spans it. */
static struct tcp_flight *cut_at(struct tcp *tcp, uint64_t position)
{
    uint32_t low = tcp->send.first, high = tcp->send.last;

    while (low < high) {
        uint32_t middle = (low + high) / 2;
        if (flight_end(&tcp->flights[middle]) <= position)
            low = middle + 1;
        else
            high = middle;
    }
    struct tcp_flight *flight = &tcp->flights[low];
    if (low == tcp->send.last || flight->start == position)
        return flight;
    memmove(flight + 1, flight, (tcp->send.last++ - low) * sizeof *flight);
    flight[0].size = (uint32_t)(position - flight->start);
    flight[1].start = position;
    flight[1].size -= flight[0].size;
    return flight + 1;
}

/* Makes flights start and end at these positions and returns the first, or NULL without room. */
struct tcp_flight *flights_isolate(struct tcp *tcp, uint64_t start, uint64_t end)
{
    if (!reserve(tcp, 2))
        return NULL;
    cut_at(tcp, end);
    return cut_at(tcp, start);
}

void flights_mark(struct tcp *tcp, struct tcp_flight *flight, bool sacked, bool lost)
{
    tcp->send.sacked += (uint32_t)(sacked - flight->sacked) * flight->size;
    tcp->send.lost += (uint32_t)(lost - flight->lost) * flight->size;
    flight->sacked = sacked;
    flight->lost = lost;
}

void flights_drop_before(struct tcp *tcp, uint64_t position)
{
    struct tcp_sender *send = &tcp->send;

    flights_each(flight, tcp)
    {
        uint32_t size = (uint32_t)(min_u64(position, flight_end(flight)) - flight->start);
        send->sacked -= flight->sacked * size;
        send->lost -= flight->lost * size;
        flight->start += size;
        flight->size -= size;
        if (flight->size)
            return;
        send->first++;
    }
    send->first = send->last = 0;
}

void flights_join_sacked(struct tcp *tcp)
{
    uint32_t kept = tcp->send.first;

    flights_each(flight, tcp)
    {
        if (kept > tcp->send.first && flight->sacked && tcp->flights[kept - 1].sacked)
            tcp->flights[kept - 1].size += flight->size;
        else
            tcp->flights[kept++] = *flight;
    }
    tcp->send.last = kept;
}

/* Forgets every SACK too. */
void flights_lose_all(struct tcp *tcp)
{
    struct tcp_sender *send = &tcp->send;

    send->sacked = send->first = 0;
    send->last = 1;
    send->lost = (uint32_t)(send->next - send->queue.head);
    tcp->flights[0] = (struct tcp_flight){
        .start = send->queue.head, .size = send->lost, .lost = true, .resent = true};
}
