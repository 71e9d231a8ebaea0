/* How two keepers find each other for one TCP connection.
 *
 * The end that connected listens on its own port in the RDMA connection manager, whose ports are
 * not TCP's, and the other end calls it. That shows that RDMA works between the two addresses, and
 * gives the way there. No queue pair exists yet, so a peer without Shunt costs no locked memory.
 * The caller then opens a TCP connection to a port named in the answer, and each shows on it the
 * proof of rdma_proof.h. */
#pragma once

#include "path/rdma/ledger.h"

struct rdma_meeting;

/* Called once, and never from rdma_meeting_start(). `side` is the keepers' connection and now the
 * callee's, with ledger->way set; or -1, with ledger->reason set. The meeting is already freed. */
typedef void rdma_meeting_done(void *owner, int side);

/* NULL if `socket` is not connected or memory is short. */
struct rdma_meeting *rdma_meeting_start(int socket, struct rdma_ledger *ledger,
                                        rdma_meeting_done *done, void *owner);
void rdma_meeting_cancel(struct rdma_meeting *meeting);
