#include "base/settings.h"

#include <sys/auxv.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/interfaces.h"
#include "base/vma.h"
#include "shunt.h"

#define PREFIX "SHUNT_"

struct settings settings;
struct setting_choice setting_choices[SETTINGS_MOST];

static const char path_names[][8] = {"kernel", "local", "wire", "rdma"};

const char *path_name(unsigned path)
{
    return path < COUNT_OF(path_names) ? path_names[path] : "unknown";
}

bool paths_parse(struct text list, unsigned *paths)
{
    *paths = 0;
    do {
        struct text name = text_trim(text_cut(&list, ','));
        unsigned path = 0;
        while (!text_is(name, path_names[path]))
            if (++path == COUNT_OF(path_names))
                return false;
        *paths |= 1U << path;
    } while (list.at);
    *paths &= ~(1U << SHUNT_PATH_KERNEL);
    return true;
}

static bool parse_profile(struct text value)
{
    int profile = text_find(value, "default latency efficient");
    settings.profile = profile < 0 ? PROFILE_DEFAULT : (enum profile)profile;
    return profile >= 0;
}

static bool parse_paths(struct text value)
{
    return paths_parse(value, &settings.paths);
}

static bool parse_wire(struct text value)
{
    struct interface_choice interfaces[INTERFACES_MAX];

    if (value.size)
        settings.paths |= 1U << SHUNT_PATH_WIRE;
    return (!value.size || interfaces_parse(value, interfaces) > 0) &&
           text_copy(value, settings.wire, sizeof settings.wire);
}

static bool parse_keeper(struct text value)
{
    return (!value.size || value.size == sizeof settings.keeper - 1) &&
           text_copy(value, settings.keeper, sizeof settings.keeper);
}

static bool parse_spin(struct text value)
{
    static const uint64_t of_profile[] = {100 * MICROSECOND, FOREVER, 0};
    uint64_t microseconds;

    settings.spin_stretches = text_is(value, "profile");
    if (settings.spin_stretches)
        settings.spin_ns = of_profile[settings.profile];
    else if (text_is(value, "forever"))
        settings.spin_ns = FOREVER;
    else if (text_number(value, 1000000000, &microseconds))
        settings.spin_ns = microseconds * MICROSECOND;
    else
        return false;
    return true;
}

static bool parse_promote_after(struct text value)
{
    uint64_t messages = 0;
    bool good = text_number(value, 1000000000, &messages);
    settings.promote_after = (uint32_t)messages;
    return good;
}

static bool parse_switch(struct text value, bool *out)
{
    *out = text_find(value, "on 1 yes true") >= 0;
    return *out || text_find(value, "off 0 no false") >= 0;
}

static bool parse_rdma(struct text value)
{
    bool on, good = parse_switch(value, &on);

    settings.paths |= (unsigned)on << SHUNT_PATH_RDMA;
    return good;
}

/* Whoever needs the file reads it. */
static bool parse_file(struct text value)
{
    return value.size < PATH_MAX;
}

static bool parse_opt_in(struct text value)
{
    return parse_switch(value, &settings.opt_in);
}

static bool parse_application_id(struct text value)
{
    return text_copy(value, settings.application_id, sizeof settings.application_id);
}

/* `shunt run` gives its pid for "on". */
static bool parse_report(struct text value)
{
    uint64_t pid = 0;
    bool is_pid = text_number(value, INT32_MAX, &pid) && pid;

    settings.report_pid = (int)pid;
    return parse_switch(is_pid ? text_of("on") : value, &settings.report);
}

static bool parse_require_fast(struct text value)
{
    return parse_switch(value, &settings.require_fast);
}

static bool parse_thread_cpus(struct text value)
{
    uint64_t *cpus = memset(settings.thread_cpus, 0, sizeof settings.thread_cpus);

    settings.binds_threads = text_find(value, "any -1") < 0;
    if (value.size < 3 || !text_is((struct text){value.at, 2}, "0x"))
        return !settings.binds_threads || text_bits(value, CPUS_MOST - 1, cpus);
    for (size_t place = 0; place < value.size - 2; place++) {
        int digit = text_find((struct text){value.at + value.size - 1 - place, 1},
                              "0 1 2 3 4 5 6 7 8 9 a b c d e f");
        if (digit < 0 || place >= CPUS_MOST / 4)
            return false;
        cpus[place / 16] |= (uint64_t)digit << (place % 16 * 4);
    }
    return true;
}

static bool parse_log_level(struct text value)
{
    int level = text_find(value, "off error warn info debug");
    settings.log_level = level < 0 ? LOG_OFF : (enum log_level)level;
    return level >= 0;
}

/* Made absolute now, since the program may change directory. */
static bool parse_log_file(struct text value)
{
    char *path = settings.log_file;
    size_t used = 0;

    if (value.size && value.at[0] != '/' && getcwd(path, PATH_MAX - 1)) {
        used = strlen(path);
        path[used++] = '/';
    }
    bool fits = text_copy(value, path + used, PATH_MAX - used);
    if (!fits)
        path[0] = '\0';
    return fits;
}

/* Rows are parsed in this order, so a parser may use what the rows above it have set. */
const struct setting setting_table[] = {
    {"profile", "SHUNT_PROFILE", "NAME", "default", "default, latency or efficient",
     "How to wait. default spins while that pays; latency spins without end and drops the guard; "
     "efficient never spins.",
     parse_profile},
    {"paths", "SHUNT_PATHS", "LIST", "local", "kernel, or any of local, wire and rdma with commas",
     "The paths that sockets may be promoted to.", parse_paths},
    {"wire", "SHUNT_WIRE", "IFACE[:dedicated][,...]", "",
     "up to 8 different interfaces, as in eth1,eth2:dedicated",
     "Add the wire path on these interfaces. It needs shunt run, and privileges.", parse_wire},
    {"rdma", "SHUNT_RDMA", NULL, "off", "on or off",
     "Add the rdma path, for streams between hosts with RDMA. It needs shunt run.", parse_rdma},
    {"rdma-key", "SHUNT_RDMA_KEY", "FILE", "/etc/shunt.key", "a path of under 4096 bytes",
     "The secret by which the two ends of an rdma stream know each other.", parse_file},
    {"keeper", "SHUNT_KEEPER", "TICKET", "", "the value that shunt run gave it",
     "How programs reach the keeper of wire and rdma. shunt run sets it.", parse_keeper},
    {"spin", "SHUNT_SPIN", "MICROSECONDS", "profile", "0 to 1000000000, forever or profile",
     "The longest spin before a wait sleeps. The profiles give 100 (rarely 400), forever and 0.",
     parse_spin},
    {"promote-after", "SHUNT_PROMOTE_AFTER", "MESSAGES", "128", "0 to 1000000000",
     "How many messages make a socket hot. 0 promotes at once, for tests.", parse_promote_after},
    {"rules", "SHUNT_RULES", "FILE", "", "a path of under 4096 bytes",
     "A file of rules that choose paths, read in place of /etc/shunt.conf.", parse_file},
    {"opt-in", "SHUNT_OPT_IN", NULL, "off", "on or off",
     "Keep a socket on the kernel unless a rule gives it a fast path.", parse_opt_in},
    {"application-id", "SHUNT_APPLICATION_ID", "ID", "", "a name of under 64 bytes",
     "Picks among the application-id groups of the rule files.", parse_application_id},
    {"report", "SHUNT_REPORT", NULL, "off", "on or off",
     "Have each process that had traffic say at its exit how much went fast.", parse_report},
    {"require-fast", "SHUNT_REQUIRE_FAST", NULL, "off", "on or off",
     "End the program with status 69, and the reason, if a hot socket stays on the kernel.",
     parse_require_fast},
    {"thread-cpus", "SHUNT_THREAD_CPUS", "LIST", "any",
     "any, a list such as 0,4-7, or a mask such as 0xf1",
     "The CPUs that Shunt's own threads run on.", parse_thread_cpus},
    {"log-level", "SHUNT_LOG_LEVEL", "LEVEL", "off", "off, error, warn, info or debug",
     "How much the library says.", parse_log_level},
    {"log-file", "SHUNT_LOG_FILE", "FILE", "", "a path of under 4096 bytes",
     "Append what the library says to this file, not to standard error. %d becomes the pid.",
     parse_log_file},
    {0},
};

static_assert(COUNT_OF(setting_table) <= SETTINGS_MOST, "raise SETTINGS_MOST");

const struct setting *setting_named(const char *name)
{
    const struct setting *setting = setting_table;
    while (setting->name && strcmp(setting->name, name) != 0)
        setting++;
    return setting->name ? setting : NULL;
}

bool settings_refuse(const char *variable, struct text value, const char *valid)
{
    log_notice("%s cannot be \"%.*s\": use %s", variable, (int)min_u64(value.size, 80), value.at,
               valid);
    return false;
}

/* A setuid program that gets the library from /etc/ld.so.preload must not obey its caller. */
static char **trusted_environment(void)
{
    static char *none[] = {NULL};
    return environ && !getauxval(AT_SECURE) ? environ : none;
}

static bool begins(const char *entry, const char *prefix)
{
    return entry[0] == prefix[0] && strncmp(entry, prefix, strlen(prefix)) == 0;
}

/* Finds the row of "NAME=value", and leaves the value in `entry`. */
static const struct setting *setting_of(struct text *entry)
{
    struct text name = text_cut(entry, '=');
    for (const struct setting *setting = setting_table; setting->name; setting++)
        if (text_is(name, setting->variable))
            return setting;
    return NULL;
}

static bool is_preset(const char *name)
{
    return !setting_choices[setting_named(name) - setting_table].origin;
}

bool settings_read(void)
{
    struct setting_choice given[COUNT_OF(setting_table)] = {0};
    bool has_vma = false;

    for (char **entry = trusted_environment(); *entry; entry++) {
        has_vma |= begins(*entry, VMA_PREFIX);
        if (!begins(*entry, PREFIX))
            continue;
        struct text value = text_of(*entry);
        const struct setting *setting = setting_of(&value);
        value = text_trim(value);
        if (setting && value.size)
            given[setting - setting_table] = (struct setting_choice){value, setting->variable};
    }

    bool good = !has_vma || vma_read(given);
    for (const struct setting *setting = setting_table; setting->name; setting++) {
        struct setting_choice choice = given[setting - setting_table];
        if (choice.origin && !setting->parse(choice.value)) {
            good = good && settings_refuse(choice.origin, choice.value, setting->valid);
            choice.origin = NULL;
        }
        if (!choice.origin) {
            choice.value = text_of(setting->preset);
            setting->parse(choice.value);
        }
        setting_choices[setting - setting_table] = choice;
    }
    settings.sdp_paths = is_preset("paths") && is_preset("rdma") ? 1U << SHUNT_PATH_RDMA : 0;
    return good;
}

void settings_warn_of_unknown(void)
{
    for (char **entry = trusted_environment(); *entry; entry++) {
        if (!begins(*entry, PREFIX))
            continue;
        struct text text = text_of(*entry);
        if (!setting_of(&text))
            log_notice("%.*s is not a setting and is ignored: shunt config lists them",
                       (int)strcspn(*entry, "="), *entry);
    }
}

void settings_load(void)
{
    if (!settings_read())
        settings.paths = 0;
    if (!settings.paths || !settings.keeper[0])
        settings.sdp_paths = 0;
    settings_warn_of_unknown();
}
