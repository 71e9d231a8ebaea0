/* The names of things, the same in every view. */
#pragma once

#include "base/words.h"
#include "cli/watch/survey.h"

/* Three figures and a suffix: "999", "1.20k", "34.5M". */
struct words short_words(double number);

const char *protocol_name(const struct socket_reading *socket);
const char *state_name(const struct socket_reading *socket);
const char *verdict_name(const struct process_reading *process);
