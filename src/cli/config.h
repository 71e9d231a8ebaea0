#pragma once

#include "base/base.h"

/* Names each error in the rule files on standard error. Returns true if there is none. */
bool config_check_rules(void);
