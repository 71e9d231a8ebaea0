/* The first bytes of a connection, each way. Two ends that disagree on them have something
 * between them, such as a proxy that keeps the addresses, which a path must not bypass. */
#pragma once

#include "base/base.h"

#define OPENING_SIZE 64

struct opening_half {
    uint8_t size;
    uint8_t bytes[OPENING_SIZE];
};

struct opening {
    struct opening_half sent, received;
};
