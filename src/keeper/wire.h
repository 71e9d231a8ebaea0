/* The keeper's wire service: it loads and attaches a set of BPF programs for each process, and
 * hands that process the means to receive and send. It alone holds the links, so they end when the
 * process does. */
#pragma once

#include <bpf/libbpf.h>

#include "base/interfaces.h"
#include "keeper/keeper.h"
#include "path/wire/shared.h"

struct wire_interface {
    struct interface_choice choice;
    struct wire_device device;
};

extern struct wire_interface wire_interfaces[INTERFACES_MAX];
extern unsigned wire_interface_count;

/* Both say what is missing and exit. The second readies the service for the value of --wire. */
void wire_check(void);
void wire_start(const char *list);

/* Whether privileges may be used on a client's socket: the client is attached, and the socket is of
 * our network namespace. In a namespace of its own, anyone can give a socket any address. */
bool wire_serves(const struct keeper_client *client, int socket);

/* wire_programs.c */

/* NULL with errno set on failure. */
struct bpf_object *wire_load(void);
int wire_map(const struct bpf_object *object, const char *name);
int wire_program(const struct bpf_object *object, const char *name);

/* These return a descriptor or -errno. */
int wire_attach(const struct bpf_object *object, unsigned ifindex, bool ingress);
int wire_attach_xdp(const struct bpf_object *object, unsigned ifindex);

bool wire_kernel_has_tcx(void);

/* wire_sockets.c: each returns a descriptor or -errno. */

/* One for datagrams has a UDP socket's small buffer, so that it refuses a packet before the
 * device's queue would drop one. */
int wire_packet_socket(bool for_streams);

/* It sends whole IP packets, and to this host too. */
int wire_raw_socket(int family);

/* `frames` gets the memory that the socket receives in and sends from. */
int wire_queue_socket(unsigned ifindex, unsigned queue, int *frames, bool *zero_copy);

/* wire_changes.c */

/* Fills in a device by its name, or returns false. */
bool wire_describe(const char *name, struct wire_device *device);

/* Calls `changed` after each change to links, addresses, routes, neighbours, rules or memberships,
 * with how far to move the generation. */
bool wire_follow_changes(void (*changed)(uint32_t step));

extern bool wire_has_ipsec;
