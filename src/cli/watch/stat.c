/* `shunt stat`, with the flags of vma_stats. */
#include <stdio.h>
#include <unistd.h>

#include "base/sys.h"
#include "base/text.h"
#include "cli/command.h"
#include "cli/watch/views.h"

#define DESCRIPTOR_MOST ((1 << 24) - 1)

static struct {
    const char *choice;
    enum view view;
    bool json, changes, zero, has_cycles;
    uint64_t interval, cycles;
    uint64_t *descriptors; /* a bit for each that is shown; NULL shows all */
} options = {.view = VIEW_BASIC};

/* `names` has each choice's number, from 1, and then its name. */
static int numbered_choice(const char *flag, const char *value, const char *names,
                           const char *valid)
{
    int place = text_find(text_of(value), names);

    if (place < 0)
        refuse_flag(flag, value, valid);
    return place / 2 + 1;
}

static void take_flag(int key, const char *value)
{
    uint64_t pid;

    switch (key) {
    case 'p':
        if (!text_number(text_of(value), INT32_MAX, &pid))
            refuse_flag("pid", value, "a number");
        options.choice = value;
        break;
    case 'n':
        options.choice = value;
        break;
    case 'v':
        options.view = (enum view)numbered_choice(
            "view", value, "1 basic 2 extra 3 full 4 multicast 5 netstat",
            "basic, extra, full, multicast, netstat or 1 to 5");
        break;
    case 'd':
        options.changes =
            numbered_choice("details", value, "1 totals 2 deltas", "totals, deltas, 1 or 2") == 2;
        break;
    case 'i':
        options.interval = interval_flag(value);
        break;
    case 'c':
        if (!text_number(text_of(value), UINT32_MAX, &options.cycles))
            refuse_flag("cycles", value, "a count, or 0 for no end");
        options.has_cycles = true;
        break;
    case 's':
        if (!options.descriptors)
            options.descriptors = must(calloc(DESCRIPTOR_MOST / 64 + 1, sizeof(uint64_t)));
        if (!text_bits(text_of(value), DESCRIPTOR_MOST, options.descriptors))
            refuse_flag("sockets", value, "descriptors such as 4,7-9");
        break;
    default:
        options.zero |= key == 'z';
        options.json |= key == 'j';
    }
}

static void show(struct survey *survey, bool first)
{
    each_process (process, survey) {
        size_t kept = 0;
        each_socket (socket, process) {
            uint32_t fd = (uint32_t)socket->stats.fd;
            if (!options.descriptors ||
                (fd <= DESCRIPTOR_MOST && options.descriptors[fd / 64] >> fd % 64 & 1))
                process->sockets[kept++] = *socket;
        }
        process->socket_count = kept;
    }
    if (!options.json && !first)
        putchar('\n');
    if (options.json)
        view_json(survey);
    else
        view_text(survey, options.view);
}

static int stat_main(int count, char **operands)
{
    if (count && options.choice)
        fail(EXIT_USAGE, "name one process, not both %s and %s", options.choice, operands[0]);
    const char *choice = count ? survey_choice(count, operands) : options.choice;
    uint64_t cycles = options.has_cycles ? options.cycles : !options.interval && !options.changes;
    struct survey last = survey_begin(choice, options.zero ? STATS_ZERO : STATS_READ);
    uint64_t shown = 0;

    if (!options.changes)
        show(&last, !shown++);
    while ((!cycles || shown < cycles) && fflush(stdout) == 0) {
        sys_sleep(options.interval ? options.interval : SECOND);
        struct survey now = survey_take(choice, STATS_READ);
        if (choice && !now.count)
            break;
        struct survey changes = survey_changes(&last, &now);
        show(options.changes ? &changes : &now, !shown++);
        survey_free(&changes);
        survey_free(&last);
        last = now;
    }
    survey_free(&last);
    return EXIT_SUCCESS;
}

static const struct flag flags[] = {
    {"pid", 'p', "PID", "Show this process and its descendants."},
    {"name", 'n', "NAME", "Show the programs of this name and their descendants."},
    {"view", 'v', "VIEW",
     "basic (1); extra (2) adds queues and polls; full (3) adds threads, memory and the audit; "
     "multicast (4); netstat (5)."},
    {"details", 'd', "KIND", "totals (1), or deltas (2) over each interval."},
    {"interval", 'i', "SECONDS", "Repeat at this interval, until the process ends."},
    {"cycles", 'c', "COUNT", "Stop after this many reports; 0 means never."},
    {"sockets", 's', "LIST", "Show only these descriptors, such as 4,7-9."},
    {"zero", 'z', NULL, "Set the process's counters to zero first."},
    {"json", 'j', NULL, "Print everything, as one line of JSON for each report."},
    {"find_pid", 'f', NULL, "Has no effect; vma_stats has it."},
    {"forbid_clean", 'F', NULL, "Has no effect; vma_stats has it."},
    {"directory", 'k', "FOLDER", "Has no effect; vma_stats has it."},
    {0},
};

const struct command stat_command = {
    .name = "stat",
    .operands = "[PID|NAME]",
    .summary = "Show each socket's path and traffic, and why it is on the kernel",
    .flags = flags,
    .take_flag = take_flag,
    .run = stat_main,
};
