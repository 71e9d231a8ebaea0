/* For cases with two hosts (see ../wire/hosts.cmake), either or both of them under Shunt. */
#pragma once

#include "support/ends.h"
#include "support/net.h"
#include "support/path.h"

#define MEGABYTE ((size_t)1 << 20)

/* Runs a command in the namespace of the switch, whose ports are port1 and port2. */
void on_switch(const char *command);

/* Makes this host send each segment as a frame of its own. */
void stop_offloads(void);

/* The client sends and then the server, and each checks every byte. */
void transfer_both_ways(int fd, size_t size);

/* An idle connection is on the wire, or gets back there, wherever it is under Shunt. */
void prove_wire(int fd);

/* A number from what `shunt stat --json` says of this process's only connection. */
long stat_number(const char *name);
