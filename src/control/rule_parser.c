#include "control/rule_parser.h"

#include <arpa/inet.h>
#include <stdio.h>

#include "base/settings.h"

#define ANYWHERE ((struct place){.high = UINT16_MAX})
#define ANY_NAME ((struct text){"*", 1})
#define MAPPED_PREFIX 96

struct parser {
    struct rule_reader *reader;
    struct text rest; /* of the line */
    struct text group_program, group_id;
};

static bool expected(struct parser *parser, const char *wanted, struct text found)
{
    char cause[256];

    found = text_trim(found);
    if (found.size)
        snprintf(cause, sizeof cause, "expected %s, not \"%.*s\"", wanted,
                 (int)min_u64(found.size, 60), found.at);
    else
        snprintf(cause, sizeof cause, "%s is missing", wanted);
    parser->reader->refuse(parser->reader, cause);
    return false;
}

static bool parse_end(struct parser *parser)
{
    return !text_trim(parser->rest).size || expected(parser, "the end of the line", parser->rest);
}

static bool parse_network(struct parser *parser, struct text text, struct place *place)
{
    struct text host = text_trim(text_cut(&text, '/'));
    char string[INET6_ADDRSTRLEN] = "";
    uint64_t bits = 128, skipped = 0;

    if (host.size > 2 && host.at[0] == '[' && host.at[host.size - 1] == ']')
        host = (struct text){host.at + 1, host.size - 2};
    if (text_is(host, "*") && !text.at)
        return true;
    text_copy(host, string, sizeof string);
    if (inet_pton(AF_INET, string, &place->ip.s6_addr32[3]) == 1) {
        place->ip.s6_addr16[5] = 0xffff;
        skipped = MAPPED_PREFIX;
        bits = place->ip.s6_addr32[3] ? 32 : 0;
    } else if (inet_pton(AF_INET6, string, &place->ip) == 1) {
        bits = IN6_IS_ADDR_UNSPECIFIED(&place->ip) ? 0 : 128;
    } else {
        return expected(parser, "* or a numeric address", host);
    }
    if (text.at && !text_number(text_trim(text), 128 - skipped, &bits))
        return expected(parser, skipped ? "a prefix length up to 32" : "a prefix length up to 128",
                        text);

    /* A server bound to 0.0.0.0 or :: answers on every address. */
    place->prefix = (uint16_t)(bits || text.at ? bits + skipped : 0);
    return true;
}

/* The network ends at the next colon, but an IPv6 one at the colon after its bracket, or else at
 * the line's last. */
static struct text cut_network(struct text *rest)
{
    struct text all = text_trim(*rest);

    *rest = all;
    struct text network = text_cut(rest, ':');
    if (!rest->at || text_is(text_trim(network), "*") || memchr(network.at, '.', network.size))
        return network;

    const char *from =
        all.at[0] == '[' ? memchr(all.at, ']', all.size) : memrchr(all.at, ':', all.size);
    size_t skipped = from ? (size_t)(from - all.at) : all.size;
    *rest = (struct text){all.at + skipped, all.size - skipped};
    network = text_trim((struct text){all.at, skipped + text_cut(rest, ':').size});
    if (network.size > 2 && network.at[0] == '[' && network.at[network.size - 1] == ']')
        return (struct text){network.at + 1, network.size - 2};
    return network;
}

static bool parse_place(struct parser *parser, struct place *place)
{
    uint64_t low = 0, high = UINT16_MAX;

    if (!parse_network(parser, cut_network(&parser->rest), place))
        return false;
    struct text ports = text_trim(text_cut(&parser->rest, ':'));
    if (!text_is(ports, "*") && !text_range(ports, UINT16_MAX, &low, &high))
        return expected(parser, "a port (*, N or a rising N-M, up to 65535)", ports);
    place->low = (uint16_t)low;
    place->high = (uint16_t)high;
    return true;
}

static bool parse_paths(struct parser *parser, struct rule *rule)
{
    struct text list = text_word(&parser->rest);

    while (list.size && list.at[list.size - 1] == ',' && text_trim(parser->rest).size) {
        struct text more = text_word(&parser->rest);
        list.size = (size_t)(more.at - list.at) + more.size;
    }
    rule->sdp = text_find(list, "sdp both") >= 0;
    if (rule->sdp || text_find(list, "* any vma sa") >= 0)
        rule->paths = RULE_ANY_PATH;
    else if (text_find(list, "os tcp") >= 0)
        rule->paths = 0;
    else if (!paths_parse(list, &rule->paths))
        return expected(parser,
                        "a path (any, kernel, local, wire, rdma, vma, os, sdp, tcp or both)", list);
    return true;
}

static bool parse_role(struct parser *parser, enum role *role)
{
    struct rule_reader *reader = parser->reader;
    struct text word = text_word(&parser->rest);
    int vma = text_find(word, ROLE_NAMES), sdp = text_find(word, "server client listen connect");

    if (vma < 0 && sdp < 0)
        return expected(parser,
                        "a role (tcp_server, tcp_client, udp_receiver, udp_sender, udp_connect, "
                        "server or client)",
                        word);
    *role = (enum role)(1 << (vma < 0 ? sdp % 2 : vma));
    reader->id = vma < 0 ? ANY_NAME : parser->group_id;
    reader->program = vma < 0 ? text_word(&parser->rest) : parser->group_program;
    if (vma < 0 && !text_trim(parser->rest).size)
        return expected(parser, "a program name, then an address", reader->program);
    return true;
}

static bool parse_use(struct parser *parser)
{
    struct rule rule = {.local = ANYWHERE, .remote = ANYWHERE};

    if (!parse_paths(parser, &rule) || !parse_role(parser, &rule.role))
        return false;
    bool receives = rule.role & (ROLE_TCP_SERVER | ROLE_UDP_RECEIVER);
    if (!parse_place(parser, receives ? &rule.local : &rule.remote))
        return false;
    if (parser->rest.at && !parse_place(parser, receives ? &rule.remote : &rule.local))
        return false;
    if (!parse_end(parser))
        return false;
    parser->reader->take(parser->reader, &rule);
    return true;
}

static bool parse_group(struct parser *parser)
{
    parser->group_program = text_word(&parser->rest);
    parser->group_id = text_word(&parser->rest);
    if (!parser->group_id.size)
        parser->group_id = ANY_NAME;
    return parser->group_program.size ? parse_end(parser)
                                      : expected(parser, "a program name", parser->rest);
}

/* Checked and dropped: the shipped libsdp.conf has one, and Shunt is silent unless asked. */
static bool parse_log(struct parser *parser)
{
    for (struct text word; (word = text_word(&parser->rest)).size;) {
        struct text value = text_word(&parser->rest);
        uint64_t level;

        if (text_is(word, "min-level")) {
            if (!text_number(value, 9, &level))
                return expected(parser, "a level from 1 to 9", value);
        } else if (!text_is(word, "destination")) {
            return expected(parser, "destination or min-level", word);
        } else if (text_is(value, "file") ? !text_word(&parser->rest).size
                                          : text_find(value, "stderr syslog") < 0) {
            return expected(parser, "stderr, syslog or file NAME", value);
        }
    }
    return true;
}

static bool parse_line(struct parser *parser)
{
    for (size_t i = 0; i + 1 < parser->rest.size; i++)
        if (!memcmp(parser->rest.at + i, "\xc2\xa0", 2))
            return expected(parser, "a plain space", text_of("no-break space"));

    struct text word = text_word(&parser->rest);
    if (text_is(word, "use"))
        return parse_use(parser);
    if (text_is(word, "application-id"))
        return parse_group(parser);
    if (text_is(word, "log"))
        return parse_log(parser);
    return !word.size || expected(parser, "use, application-id or log", word);
}

void rules_parse(struct rule_reader *reader, struct text file)
{
    struct parser parser = {reader, {0}, ANY_NAME, ANY_NAME};

    reader->line = 0;
    if (memchr(file.at, '\0', file.size)) {
        reader->refuse(reader, "it is binary or UTF-16: save it as UTF-8 text");
        return;
    }
    while (file.at) {
        struct text lines = text_cut(&file, '\n');

        /* A carriage return ends a line too, unless a line feed follows. */
        do {
            struct text line = text_cut(&lines, '\r');
            if (line.size >= 3 && !memcmp(line.at, "\xef\xbb\xbf", 3))
                line = (struct text){line.at + 3, line.size - 3};
            reader->line++;
            parser.rest = text_cut(&line, '#');
            parse_line(&parser);
        } while (lines.size);
    }
}

bool place_holds(const struct place *place, const struct address *address)
{
    unsigned whole = place->prefix / 8, spare = place->prefix % 8;

    return address->port >= place->low && address->port <= place->high &&
           !memcmp(&place->ip, &address->ip, whole) &&
           !(spare && (place->ip.s6_addr[whole] ^ address->ip.s6_addr[whole]) >> (8 - spare));
}

/* Only the last star is ever tried again, which is enough and keeps the time bounded. */
bool pattern_matches(struct text pattern, const char *name)
{
    const char *retry_name = NULL;
    size_t at = 0, retry_at = 0;

    while (*name || at < pattern.size) {
        char wanted = at < pattern.size ? pattern.at[at] : '\0';
        if (wanted == '*') {
            retry_at = ++at;
            retry_name = name;
        } else if (*name && (wanted == '?' || text_lower(wanted) == text_lower(*name))) {
            at++, name++;
        } else if (retry_name && *retry_name) {
            at = retry_at;
            name = ++retry_name;
        } else {
            return false;
        }
    }
    return true;
}
