/* Addresses as text. It is returned by value, and so lasts until the end of the statement. */
#pragma once

#include "base/address.h"

struct words {
    char text[64];
};

struct words ip_words(const struct in6_addr *ip);

/* "192.0.2.1:80" or "[2001:db8::1]:80", with * for what is not set. */
struct words address_words(const struct address *address);
