/* The first bytes of a connection, each way. Only its two ends have seen them, so they are what a
 * peer on another host must know to show that it is the other end. */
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
