#include "control/rules.h"

#include "base/settings.h"

unsigned rules_paths(unsigned roles, const struct address *local, const struct address *remote)
{
    (void)roles, (void)local, (void)remote;
    return settings.paths;
}
