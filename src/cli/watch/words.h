/* The names of things, the same in every view. Texts are returned by value, and so last until the
 * end of the statement. */
#pragma once

#include "cli/watch/survey.h"

struct words {
    char text[64];
};

struct words ip_words(const struct in6_addr *ip);

/* "192.0.2.1:80" or "[2001:db8::1]:80", with * for what is not set. */
struct words address_words(const struct address *address);

/* Three figures and a suffix: "999", "1.20k", "34.5M". */
struct words short_words(double number);

const char *protocol_name(const struct socket_reading *socket);
const char *state_name(const struct socket_reading *socket);
const char *verdict_name(const struct process_reading *process);
