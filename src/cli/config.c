#include <stdio.h>
#include <stdlib.h>

#include "base/settings.h"
#include "cli/command.h"

static int config(int count, char **operands)
{
    (void)count, (void)operands;
    settings_warn_of_unknown();
    for (const struct setting *setting = setting_table; setting->name; setting++) {
        struct setting_choice choice = setting_choices[setting - setting_table];
        const char *origin = choice.origin ? choice.origin : "default";
        bool flag = command_has_flag_for(setting->name);
        printf("%-20s %-12.*s %s%s\n", setting->variable, (int)choice.value.size, choice.value.at,
               flag ? "--" : "", flag ? setting->name : origin);
    }
    return EXIT_SUCCESS;
}

const struct command config_command = {
    .name = "config",
    .operands = "",
    .summary = "Show the settings in force, and where each came from",
    .takes_settings = true,
    .run = config,
};
