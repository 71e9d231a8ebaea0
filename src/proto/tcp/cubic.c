/* CUBIC (RFC 9438), in bytes. Slow start also ends when the round trip grows (RFC 9406's test). */
#include "proto/tcp/parts.h"

#define CUBIC_C 0.4
#define CUBIC_BETA 0.7
#define RENO_ALPHA (3 * (1 - CUBIC_BETA) / (1 + CUBIC_BETA))
#define WINDOW_MAX (UINT32_C(1) << 30)

#define ROUND_SAMPLES 8
#define DELAY_MIN (4 * MILLISECOND)
#define DELAY_MAX (16 * MILLISECOND)

/* By bisection: the library does not link to libm, and this runs once for each loss. */
static double cube_root(double value)
{
    double root = 0;

    for (int bit = 24; bit >= 0; bit--) {
        double next = root + (double)(1 << bit) / (1 << 14);
        if (next * next * next <= value)
            root = next;
    }
    return root;
}

void cubic_sample(struct tcp *tcp, uint64_t rtt)
{
    struct tcp_cubic *cubic = &tcp->cubic;
    uint64_t base = tcp->recovery.min_rtt;

    if (cubic->window >= cubic->threshold)
        return;
    if (tcp->send.queue.head >= cubic->round_end) {
        cubic->round_end = tcp->send.next;
        cubic->round_rtt = FOREVER;
        cubic->round_samples = 0;
    }
    cubic->round_rtt = min_u64(cubic->round_rtt, rtt);
    if (++cubic->round_samples >= ROUND_SAMPLES &&
        cubic->round_rtt >= base + min_u64(max_u64(base / 8, DELAY_MIN), DELAY_MAX))
        cubic->threshold = cubic->window;
}

static double avoid_congestion(struct tcp *tcp, double acknowledged, uint64_t now)
{
    struct tcp_cubic *cubic = &tcp->cubic;
    double window = cubic->window, mss = tcp->terms.mss;

    if (!cubic->epoch) {
        cubic->epoch = now;
        cubic->reno = window;
        if (cubic->peak < window)
            cubic->peak = window;
        cubic->plateau_seconds = cube_root((cubic->peak - window) / mss / CUBIC_C);
    }
    double time = (double)(now - cubic->epoch + tcp->recovery.srtt) / (double)SECOND;
    time -= cubic->plateau_seconds;
    double target = cubic->peak + CUBIC_C * time * time * time * mss;
    if (target > 1.5 * window)
        target = 1.5 * window;

    cubic->reno += (cubic->reno < cubic->peak ? RENO_ALPHA : 1) * mss * acknowledged / window;
    if (target > window)
        window += (target - window) * acknowledged / window;
    return window > cubic->reno ? window : cubic->reno;
}

void cubic_grow(struct tcp *tcp, uint32_t acknowledged, uint64_t now)
{
    struct tcp_cubic *cubic = &tcp->cubic;
    uint64_t window = cubic->window;

    /* A window that is not being filled has not been tested. */
    if (tcp->send.queue.head - acknowledged >= cubic->limited_until) {
        cubic->epoch = 0;
        return;
    }
    if (window < cubic->threshold)
        window = min_u64(window + acknowledged, cubic->threshold);
    else
        window = (uint64_t)avoid_congestion(tcp, (double)min_u64(acknowledged, window), now);
    cubic->window = (uint32_t)min_u64(window, WINDOW_MAX);
}

void cubic_reduce(struct tcp *tcp)
{
    struct tcp_cubic *cubic = &tcp->cubic;
    double window = cubic->window;

    cubic->peak = window < cubic->peak ? window * (1 + CUBIC_BETA) / 2 : window;
    cubic->threshold = (uint32_t)max_u64((uint64_t)(window * CUBIC_BETA), 2UL * tcp->terms.mss);
    cubic->window = cubic->threshold;
    cubic->epoch = 0;
}

/* Halves the window for each timeout's worth of silence (RFC 2861). */
void cubic_restart(struct tcp *tcp, uint64_t idle)
{
    struct tcp_cubic *cubic = &tcp->cubic;
    uint64_t rto = recovery_rto(tcp), initial = (uint64_t)INITIAL_SEGMENTS * tcp->terms.mss;

    if (likely(idle < rto) || cubic->window <= initial)
        return;
    cubic->threshold = (uint32_t)max_u64(cubic->threshold, cubic->window / 4UL * 3);
    cubic->window = (uint32_t)max_u64(cubic->window >> min_u64(idle / rto, 31), initial);
    cubic->epoch = 0;
}
