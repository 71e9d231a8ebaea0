#include "cli/command.h"

#include <ctype.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/settings.h"

#define FLAGS_MOST 32
#define FIRST_SETTING_KEY 256
#define HELP_COLUMN 30

static bool flag_given[SETTINGS_MOST];

static bool has_letter(const struct flag *flag)
{
    return flag->key < FIRST_SETTING_KEY && isalpha(flag->key);
}

static void print_flag(const struct flag *flag)
{
    int column = has_letter(flag) ? printf("  -%c, ", flag->key) : printf("      ");

    column += printf("--%s", flag->name);
    if (flag->argument)
        column += printf("=%s", flag->argument);
    if (column + 2 > HELP_COLUMN)
        column = printf("\n") - 1;
    printf("%*s", HELP_COLUMN - column, "");
    if (flag->key < FIRST_SETTING_KEY) {
        print_wrapped(flag->help, HELP_COLUMN);
        return;
    }

    const struct setting *setting = &setting_table[flag->key - FIRST_SETTING_KEY];
    char *help = *setting->preset && setting->argument
                     ? format("%s Use %s. [%s=%s]", flag->help, setting->valid, setting->variable,
                              setting->preset)
                     : format("%s [%s]", flag->help, setting->variable);
    print_wrapped(help, HELP_COLUMN);
    free(help);
}

static void print_help(const struct command *command, const struct flag *flags)
{
    printf("Usage: shunt %s [OPTION]...%s%s\n%s.\n\n", command->name, *command->operands ? " " : "",
           command->operands, command->summary);
    for (; flags->name; flags++)
        print_flag(flags);
}

static void list_flags(const struct command *command, struct flag *out)
{
    for (const struct flag *flag = command->flags; flag && flag->name; flag++)
        *out++ = *flag;
    for (int row = 0; command->takes_settings && setting_table[row].name; row++) {
        const struct setting *setting = &setting_table[row];
        *out++ =
            (struct flag){setting->name, FIRST_SETTING_KEY + row, setting->argument, setting->help};
    }
    *out = (struct flag){"help", 'h', NULL, "Show this help."};
}

void refuse_flag(const char *name, const char *value, const char *valid)
{
    fail(EXIT_USAGE, "--%s cannot be \"%.80s\": use %s", name, value, valid);
}

uint64_t interval_flag(const char *value)
{
    char *end;
    double seconds = strtod(value, &end);

    if (*end || !(seconds >= 0.01 && seconds <= 86400))
        refuse_flag("interval", value, "0.01 to 86400 seconds");
    return (uint64_t)(seconds * SECOND);
}

static void take_setting(const struct setting *setting, const char *value)
{
    if (!setting->parse(text_trim(text_of(value))))
        refuse_flag(setting->name, value, setting->valid);
    setenv(setting->variable, value, true);
    flag_given[setting - setting_table] = true;
}

bool command_has_flag_for(const char *setting)
{
    return flag_given[setting_named(setting) - setting_table];
}

int command_read_flags(const struct command *command, int argc, char **argv)
{
    struct flag flags[FLAGS_MOST + SETTINGS_MOST] = {0};
    struct option options[COUNT_OF(flags)] = {0};
    char letters[2 * COUNT_OF(flags)] = {0}, *end = letters;

    /* What follows the program's name belongs to the program. */
    if (command == &run_command)
        *end++ = '+';
    *end++ = ':';
    list_flags(command, flags);
    for (int i = 0; flags[i].name; i++) {
        options[i] = (struct option){flags[i].name, flags[i].argument != NULL, NULL, flags[i].key};
        if (has_letter(&flags[i]))
            end += sprintf(end, "%c%s", flags[i].key, flags[i].argument ? ":" : "");
    }

    for (int key; (key = getopt_long(argc, argv, letters, options, NULL)) != -1;) {
        if (key == ':')
            fail(EXIT_USAGE, "%s needs a value: see shunt %s --help", argv[optind - 1],
                 command->name);
        if (key == '?' && optopt > ' ' && optopt < 127 && !strchr(letters, optopt))
            fail(EXIT_USAGE, "-%c is not an option: see shunt %s --help", optopt, command->name);
        if (key == '?')
            fail(EXIT_USAGE, "%s is not an option: see shunt %s --help", argv[optind - 1],
                 command->name);
        if (key == 'h') {
            print_help(command, flags);
            exit(EXIT_SUCCESS);
        }
        if (key >= FIRST_SETTING_KEY)
            take_setting(&setting_table[key - FIRST_SETTING_KEY], optarg ? optarg : "on");
        else
            command->take_flag(key, optarg);
    }

    /* The command's own complaints belong on the terminal, whatever --log-file says. */
    settings.log_file[0] = '\0';
    if (command->takes_settings && !settings_read())
        exit(EXIT_USAGE);
    return optind;
}
