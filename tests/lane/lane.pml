/* One lane and the kernel's stream behind it, as docs/protocol.md describes them. Each statement is
 * one load, store, compare-and-swap or system call, and either side may die between any two.
 *
 * Byte i has the value i. The model checks that:
 *   - the reader gets the bytes in order, each once;
 *   - it gets every byte whose send returned, before the end of the stream;
 *   - it never sleeps while such a byte lies on the lane, even with no write-back tick;
 *   - neither side is left waiting for the other.
 *
 * Each BROKEN_ name switches on a plausible mistake, which the check must find. */

#ifndef BYTES
#define BYTES 3
#endif
#define RING 2

/* Shared memory. */
byte ring[RING], head, tail, kernel_sent, kernel_sent_at_claim, kernel_read;
bool claim, sender_in_kernel, closed;
bool asleep, revoked; /* in `attention` */
bool bell_ready, bell_asleep;
bool sender_dead, reader_dead; /* the life pages */

/* The kernel. */
chan stream = [BYTES] of {byte};
bool ended;

/* The observer. */
byte accepted, delivered;
bool sending, sleeping, finished;
bool by_bell; /* the reader waits in an epoll set */

inline write_back()
{
    do
    :: h = head;
       if
       :: h == tail -> break
       :: else
       fi;
       kernel_sent_at_claim = sent;
       if
       :: atomic { head == h -> claim = true }
#ifdef BROKEN_REMOVE_THEN_SEND
          atomic { head = tail; claim = false }
#endif
          /* The kernel may take only a part. */
          atomic {
              do
              :: h < tail -> stream ! ring[h % RING]; h++; sent++;
                 if
                 :: break
                 :: skip
                 fi
              :: else -> break
              od
          }
#ifdef BROKEN_HEAD_BEFORE_COUNT
          atomic { head = h; claim = false }
          kernel_sent = sent
#else
          kernel_sent = sent;
          atomic { head = h; claim = false }
#endif
       :: head != h
       fi
    od;
    h = 0
}

inline announce()
{
    if
    :: by_bell -> bell_ready = true; unseen = bell_asleep
    :: else -> unseen = asleep
    fi;
    unseen = unseen || revoked || reader_dead
}

proctype sender() provided (!sender_dead)
{
    byte h, sent;
    bool unseen;

    do
    :: accepted < BYTES ->
       sending = true;
       if
       :: tail - head < RING && !asleep && !revoked && !reader_dead ->
          ring[tail % RING] = accepted;
#ifdef BROKEN_NO_FENCE
          announce();
          tail++;
#else
          tail++;
          announce();
#endif
          if
          :: unseen -> unseen = false; write_back()
          :: else
          fi
       :: true -> /* a send may always take the kernel */
#ifndef BROKEN_OVERTAKE
          write_back();
#endif
          sender_in_kernel = true;
          atomic { stream ! accepted; sent++ }
          atomic { kernel_sent = sent; sender_in_kernel = false }
          bell_ready = by_bell
       fi;
       atomic { accepted++; sending = false }
    :: head != tail -> write_back() /* the tick, which may never come */
    :: write_back();
       closed = true;
       ended = true;
       break
    od
}

inline deliver()
{
    assert(value == delivered);
    delivered++;
    value = 0
}

inline read_kernel()
{
    if
    :: atomic { stream ? value -> sleeping = false; deliver() }
       kernel_read++
    :: atomic { ended && empty(stream) -> sleeping = false; saw_end = true }
    fi
}

inline look()
{
    atomic { h = head; claimed = claim }
    t = tail;
    older = kernel_sent > kernel_read;
    atomic {
        if
        :: claimed && kernel_read - kernel_sent_at_claim >= t - h ->
           h = t; claimed = false; older = false
        :: else
        fi
    }
}

proctype reader() provided (!reader_dead)
{
    byte h, t, value;
    bool claimed, older, saw_end, dead;

    do
    :: dead = sender_dead;
       if
       :: dead && saw_end && claim ->
#ifndef BROKEN_NO_SKIP
          head = head + (kernel_read - kernel_sent_at_claim);
#endif
          claim = false
       :: else
       fi;
       bell_ready = false;
       look();
       if
       :: older -> read_kernel()
       :: !older && claimed ->
          if
          :: dead -> read_kernel()
          :: else -> !claim || sender_dead
          fi
       :: !older && !claimed && h != t ->
          value = ring[h % RING];
          atomic {
              if
              :: head == h && !claim -> head++; deliver()
              :: else -> value = 0
              fi
          }
       :: !older && !claimed && h == t ->
          if
          :: saw_end -> break
          :: !saw_end && (nempty(stream) || ended) -> read_kernel() /* without sleeping */
          :: !saw_end && !by_bell ->
             asleep = true;
#ifndef BROKEN_NO_LAST_LOOK
             look();
#endif
             if
             :: h == t -> sleeping = true; read_kernel()
             :: else
             fi;
             asleep = false
          :: !saw_end && by_bell ->
             bell_asleep = true;
             if
             :: !bell_ready ->
                sleeping = true;
                atomic { nempty(stream) || ended -> sleeping = false }
             :: else
             fi;
             bell_asleep = false
          :: !saw_end && !revoked ->
             /* A retreat. Once it finds the lane empty, the reader uses the kernel alone. */
             revoked = true;
             look();
             if
             :: h == t && !claimed ->
                do
                :: !saw_end -> sleeping = true; read_kernel()
                :: else -> goto done
                od
             :: else
             fi
          fi
       fi;
       atomic { h = 0; t = 0; claimed = false; older = false; dead = false }
    od;
done:
    assert(delivered >= accepted);
    finished = true
}

#define STRANDED (sleeping && empty(stream) && !sending && !sender_dead && !reader_dead && \
                  !ended && delivered < accepted && head != tail)

init
{
    if
    :: by_bell = true
    :: skip
    fi;
    atomic { run sender(); run reader() }
    do
    :: atomic { STRANDED -> assert(false) }
    /* The kernel marks the life page before it closes the dead process's sockets. */
    :: atomic { !sender_dead && !reader_dead && !ended -> sender_dead = true }
       ended = true
    :: atomic { !sender_dead && !reader_dead && !ended -> reader_dead = true }
    /* Nothing else can move, so each side must have died or finished. */
    :: timeout -> break
    od;
    assert((sender_dead || closed) && (reader_dead || finished))
}
