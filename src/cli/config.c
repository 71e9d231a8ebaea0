#include "cli/config.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/vma.h"
#include "base/words.h"
#include "cli/command.h"
#include "control/rules.h"

#define ERRORS_SHOWN 20

static bool check_only;
static unsigned rule_count, error_count;

static void refuse(struct rule_reader *reader, const char *cause)
{
    if (++error_count > ERRORS_SHOWN)
        return;
    if (reader->line)
        complain("%s:%u: %s", reader->file, reader->line, cause);
    else
        complain("%s: %s", reader->file, cause);
}

static void count_rule(struct rule_reader *reader, const struct rule *rule)
{
    (void)reader, (void)rule;
    rule_count++;
}

bool config_check_rules(void)
{
    rules_read(&(struct rule_reader){.take = count_rule, .refuse = refuse});
    if (error_count > ERRORS_SHOWN)
        complain("and %u more errors", error_count - ERRORS_SHOWN);
    return error_count == 0;
}

static void print_place(const char *side, const struct place *place)
{
    bool ipv4 = IN6_IS_ADDR_V4MAPPED(&place->ip);

    if (!place->prefix && !place->low && place->high == UINT16_MAX)
        return;
    if (!place->prefix)
        printf(", %s *", side);
    else
        printf(ipv4 ? ", %s %s" : ", %s [%s]", side, ip_words(&place->ip).text);
    if (place->prefix % 128)
        printf("/%d", place->prefix - (ipv4 ? 96 : 0));
    if (!place->low && place->high == UINT16_MAX)
        printf(":*");
    else
        printf(place->low == place->high ? ":%u" : ":%u-%u", place->low, place->high);
}

/* As Shunt has understood it, which may not be how it was written. */
static void print_rule(struct rule_reader *reader, const struct rule *rule)
{
    struct text names = text_of(ROLE_NAMES), role = {0};
    const char *separator = "";

    for (unsigned bit = rule->role; bit; bit >>= 1)
        role = text_word(&names);
    print_safely("%s:%u: %.*s", reader->file, reader->line, (int)role.size, role.at);
    if (!text_is(reader->program, "*"))
        print_safely(", program %.*s", (int)reader->program.size, reader->program.at);
    if (!text_is(reader->id, "*"))
        print_safely(", id %.*s", (int)reader->id.size, reader->id.at);
    print_place("local", &rule->local);
    print_place("remote", &rule->remote);
    printf(" -> %s", rule->paths == RULE_ANY_PATH ? "any" : rule->paths ? "" : path_name(0));
    for (unsigned path = 0; rule->paths != RULE_ANY_PATH && rule->paths >> path; path++)
        if (rule->paths & 1U << path) {
            printf("%s%s", separator, path_name(path));
            separator = ",";
        }
    puts(rule->sdp ? ", as sdp" : "");
}

static void print_settings(void)
{
    printf("%-21s %-12s %s\n", "SETTING", "VALUE", "FROM");
    for (const struct setting *setting = setting_table; setting->name; setting++) {
        struct setting_choice choice = setting_choices[setting - setting_table];
        struct text value = choice.value.size ? choice.value : text_of("-");
        bool flag = command_has_flag_for(setting->name);
        print_safely("%-21s %-12.*s %s%s", setting->variable, (int)value.size, value.at,
                     flag ? "--" : "", flag ? setting->name : choice.origin ?: "default");
        putchar('\n');
    }
}

static void print_vma_variable(const char *entry)
{
    struct text name = {entry + strlen(VMA_PREFIX), strcspn(entry, "=") - strlen(VMA_PREFIX)};
    const struct vma_row *row = vma_table;

    while (row->names && text_find(name, row->names) < 0)
        row++;
    print_safely("%s: ", entry);
    if (text_is(name, "CONFIG_FILE"))
        puts("names a rule file");
    else if (!row->setting)
        printf("no effect: %s\n", row->names ? row->note : "Shunt has nothing like it");
    else if (setting_choices[setting_named(row->setting) - setting_table].origin ==
             setting_named(row->setting)->variable)
        printf("no effect: %s is set\n", setting_named(row->setting)->variable);
    else
        printf("maps to %s: %s\n", setting_named(row->setting)->variable, row->note);
}

static int config(int count, char **operands)
{
    (void)count, (void)operands;
    settings_warn_of_unknown();
    if (!config_check_rules())
        return EXIT_USAGE;
    if (check_only) {
        printf("The settings are good, with %u rule%s.\n", rule_count, rule_count == 1 ? "" : "s");
        return EXIT_SUCCESS;
    }

    print_settings();
    const char *heading = "\nVMA's variables:\n";
    for (char **entry = environ; *entry; entry++)
        if (!strncmp(*entry, VMA_PREFIX, strlen(VMA_PREFIX))) {
            fputs(heading, stdout);
            heading = "";
            print_vma_variable(*entry);
        }
    puts(rule_count ? "\nRules, of which the first match wins:" : "\nThere are no rules.");
    rules_read(&(struct rule_reader){.take = print_rule, .refuse = refuse});
    return EXIT_SUCCESS;
}

static void take_flag(int key, const char *value)
{
    (void)key, (void)value;
    check_only = true;
}

const struct command config_command = {
    .name = "config",
    .operands = "",
    .summary = "Show the settings and rules in force, and where each came from",
    .flags = (const struct flag[]){{"check", 'c', NULL, "Only look for errors."}, {0}},
    .takes_settings = true,
    .take_flag = take_flag,
    .run = config,
};
