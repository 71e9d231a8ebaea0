#include "control/rules.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "base/pool.h"
#include "base/settings.h"
#include "base/sys.h"

const struct rule_source rule_sources[RULE_SOURCE_COUNT] = {
    {"SHUNT_RULES", "/etc/shunt.conf"},
    {"VMA_CONFIG_FILE", "/etc/libvma.conf"},
    {"LIBSDP_CONFIG_FILE", "/etc/libsdp.conf"},
};

struct kept_rule {
    struct rule rule;
    struct kept_rule *next;
};

/* Written only by rules_load(), before the program has a socket. */
static struct pool kept = POOL_OF(struct kept_rule);
static struct kept_rule *first, **last = &first;
static bool all_sdp;

static const char *parse_file(struct rule_reader *reader, long fd)
{
    struct stat file = {0};
    size_t size = 0;
    long got = sys(fstat, fd, &file);

    if (got == 0 && S_ISFIFO(file.st_mode))
        return "it is a pipe, but each process must be able to read it anew";
    char *text = pages_get(RULE_FILE_MOST + 1);
    if (!text)
        return strerror(ENOMEM);
    while (size <= RULE_FILE_MOST &&
           (got = sys(read, fd, text + size, RULE_FILE_MOST + 1 - size)) > 0)
        size += (size_t)got;
    if (got == 0)
        rules_parse(reader, (struct text){text, size});
    pages_put(text, RULE_FILE_MOST + 1);
    return got == 0 ? NULL : got < 0 ? strerror((int)-got) : "it is larger than 1 MiB";
}

static void read_source(struct rule_reader *reader, const struct rule_source *source)
{
    const char *named = secure_getenv(source->variable);
    bool is_named = named && *named;

    reader->file = is_named ? named : source->usual_place;
    reader->line = 0;
    long fd = sys(openat, AT_FDCWD, reader->file, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (fd == -ENOENT && !is_named)
        return;
    const char *cause = fd < 0 ? strerror((int)-fd) : parse_file(reader, fd);
    if (cause)
        reader->refuse(reader, cause);
    if (fd >= 0)
        sys(close, fd);
}

/* Either tells libsdp to skip its file, which is the last, and to take every stream. */
static bool is_all_sdp(void)
{
    return secure_getenv("SIMPLE_LIBSDP") || secure_getenv("ALWAYS_USE_SDP");
}

void rules_read(struct rule_reader *reader)
{
    for (int i = 0; i < RULE_SOURCE_COUNT - is_all_sdp(); i++)
        read_source(reader, &rule_sources[i]);
}

static void give_up(struct rule_reader *reader, const char *cause)
{
    if (settings.paths && reader->line)
        log_notice("%s:%u: %s; sockets stay on the kernel", reader->file, reader->line, cause);
    else if (settings.paths)
        log_notice("%s: %s; sockets stay on the kernel", reader->file, cause);
    settings.paths = settings.sdp_paths = 0;
}

static void keep(struct rule_reader *reader, const struct rule *rule)
{
    if (!pattern_matches(reader->program, program_invocation_short_name) ||
        !pattern_matches(reader->id, settings.application_id))
        return;
    *last = pool_get(&kept);
    if (!*last) {
        give_up(reader, strerror(ENOMEM));
        return;
    }
    (*last)->rule = *rule;
    last = &(*last)->next;
}

void rules_load(void)
{
    all_sdp = is_all_sdp();
    rules_read(&(struct rule_reader){.take = keep, .refuse = give_up});
}

static const struct rule *find(unsigned roles, const struct address *local,
                               const struct address *remote)
{
    for (const struct kept_rule *each = first; each; each = each->next)
        if ((each->rule.role & roles) && place_holds(&each->rule.local, local) &&
            place_holds(&each->rule.remote, remote))
            return &each->rule;
    return NULL;
}

unsigned rules_paths(unsigned roles, const struct address *local, const struct address *remote)
{
    /* A udp_connect rule speaks for both directions, wherever it stands. */
    const struct rule *rule = find(roles & ROLE_UDP_CONNECT, local, remote);

    if (!rule)
        rule = find(roles, local, remote);

    bool sdp = roles & (ROLE_TCP_SERVER | ROLE_TCP_CLIENT) &&
               (all_sdp || roles & ROLE_SDP || (rule && rule->sdp));
    unsigned allowed = settings.paths | (sdp ? settings.sdp_paths : 0);
    return allowed & (rule ? rule->paths : settings.opt_in ? 0 : RULE_ANY_PATH);
}
