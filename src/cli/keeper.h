/* Starting the helper process of `wire` and `rdma`. */
#pragma once

#include "base/base.h"

#define KEEPER_PROGRAM "shunt-keeper"

/* Whether an installed keeper could serve the wire path. If not, it says why. */
bool keeper_check_wire(void);

bool keeper_has_rdma_device(void);

/* Whether the rdma path's key can be read. If not, it says why. */
bool keeper_check_key(void);

/* Starts the keeper if the settings allow a path that needs one, and puts its ticket in the
 * environment. Ends the command if the keeper cannot do what they ask. */
void keeper_start(void);
