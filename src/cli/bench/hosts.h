/* Two hosts for `shunt bench --wire`: network namespaces joined by a veth pair. */
#pragma once

#define HOSTS_SERVER_ADDRESS "10.7.0.2"

/* The caller's private namespace becomes the client's. --wire then names the veth, attached as the
 * user's first interface was to be. */
void hosts_make(void);

void hosts_enter_server(void);
