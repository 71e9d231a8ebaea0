/* Cases with two processes. The body of a TEST_ENDS runs in both, and they keep step by meeting.
 *
 * By default both ends share the case's namespace. To run them on two hosts instead, set:
 *   TEST_CLIENT, TEST_SERVER  a command to put before each end, such as "ip netns exec a"; it must
 *                             pass descriptors on. The hosts are then shared, so use --jobs 1 for
 *                             cases that change them.
 *   TEST_ADDRESS              the server's address
 *   TEST_PATH                 the path that must carry promoted data: local, wire or rdma */
#pragma once

#include "support/test.h"

bool is_client(void);
bool is_server(void);

/* Waits until the other end has met as often, and returns the value that it brought. */
long trade(long value);
void meet(void);

/* This end is to finish with `status`, as reap() gives it, rather than with 0. */
void expect_status(int status);
/* Waits until the other end's process has ended. */
void await_other_gone(void);

/* Returns this end of a new connection, which is still cold. */
int ends_connect(void);
/* The same, promoted wherever both ends can be, and proved so. */
int ends_promoted(void);
/* Both ends call these on their end of an idle connection. */
void ends_promote(int fd);
void ends_prove_fast(int fd);
