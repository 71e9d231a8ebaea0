/* The rule engine: what each line means, what is refused, and that no input can harm it. */
#include <arpa/inet.h>

#include "base/settings.h"
#include "control/keeper.h"
#include "control/rules.h"
#include "shunt.h"
#include "support/test.h"

#define LOCAL (1U << SHUNT_PATH_LOCAL)
#define RDMA (1U << SHUNT_PATH_RDMA)
#define ALL (LOCAL | RDMA)

static struct address at(const char *ip, uint16_t port)
{
    struct address address = {.ip.s6_addr16[5] = 0xffff, .port = port};

    if (!ip)
        return (struct address){0};
    CHECK(inet_pton(AF_INET, ip, &address.ip.s6_addr32[3]) == 1 ||
          inet_pton(AF_INET6, ip, &address.ip) == 1);
    return address;
}

static void load(const char *text)
{
    char path[] = "/tmp/shunt-rules-XXXXXX";
    int fd = OK(mkstemp(path));

    CHECK_EQ(write(fd, text, strlen(text)), strlen(text));
    setenv("SHUNT_RULES", path, true);
    setenv("VMA_CONFIG_FILE", "/dev/null", true);
    setenv("LIBSDP_CONFIG_FILE", "/dev/null", true);
    if (!getenv("SHUNT_KEEPER"))
        setenv("SHUNT_PATHS", "local,rdma", true);
    program_invocation_short_name = "feed-a";
    settings_load();
    rules_load();
    unlink(path);
}

static const struct {
    const char *name, *rules;
    unsigned roles, want;
    const char *local;
    uint16_t local_port;
    const char *remote;
    uint16_t remote_port;
} choices[] = {
    {"no_rule", "", ROLE_TCP_CLIENT, ALL, NULL, 0, "192.0.2.1", 80},
    {"first_wins", "use rdma tcp_client *:80\nuse os tcp_client *:*", ROLE_TCP_CLIENT, RDMA, NULL,
     0, "192.0.2.1", 80},
    {"second", "use rdma tcp_client *:80\nuse os tcp_client *:*", ROLE_TCP_CLIENT, 0, NULL, 0,
     "192.0.2.1", 81},
    {"only_allowed_paths", "use wire, local tcp_client *:*", ROLE_TCP_CLIENT, LOCAL, NULL, 0, "::1",
     1},
    {"other_role", "use os tcp_server *:80", ROLE_TCP_CLIENT, ALL, "::1", 80, "::1", 80},
    {"server_is_local", "use os tcp_server *:80", ROLE_TCP_SERVER, 0, "::1", 80, "::1", 9},
    {"server_is_not_remote", "use os tcp_server *:80", ROLE_TCP_SERVER, ALL, "::1", 9, "::1", 80},
    {"any_address", "use os tcp_server 0.0.0.0:80", ROLE_TCP_SERVER, 0, "192.0.2.1", 80, NULL, 0},
    {"all_ipv4_is_not_ipv6", "use os tcp_server 0.0.0.0/0:80", ROLE_TCP_SERVER, ALL, "::1", 80,
     NULL, 0},
    {"prefix_in", "use os udp_sender 192.0.2.0/25:*", ROLE_UDP_SENDER, 0, NULL, 0, "192.0.2.127",
     5},
    {"prefix_out", "use os udp_sender 192.0.2.0/25:*", ROLE_UDP_SENDER, ALL, NULL, 0, "192.0.2.128",
     5},
    {"range_in", "use os udp_receiver 239.1.2.3:5-7", ROLE_UDP_RECEIVER, 0, "239.1.2.3", 7, NULL,
     0},
    {"range_out", "use os udp_receiver 239.1.2.3:5-7", ROLE_UDP_RECEIVER, ALL, "239.1.2.3", 8, NULL,
     0},
    {"both_ends", "use os tcp_client *:80:[::1]:9", ROLE_TCP_CLIENT, 0, "::1", 9, "::2", 80},
    {"both_ends_miss", "use os tcp_client *:80:[::1]:9", ROLE_TCP_CLIENT, ALL, "::1", 8, "::2", 80},
    {"ipv6_prefix", "use os tcp_client [2001:db8::/33]:*", ROLE_TCP_CLIENT, ALL, NULL, 0,
     "2001:db8:8000::", 1},
    {"connect_outranks", "use vma udp_sender *:*\nuse os udp_connect *:53",
     ROLE_UDP_SENDER | ROLE_UDP_CONNECT, 0, NULL, 0, "::1", 53},
    {"connect_only_connected", "use os udp_connect *:53", ROLE_UDP_SENDER, ALL, NULL, 0, "::1", 53},
    {"our_group", "application-id f??d-* *\nuse os tcp_client *:*", ROLE_TCP_CLIENT, 0, NULL, 0,
     "::1", 1},
    {"other_group", "application-id feed *\nuse os tcp_client *:*", ROLE_TCP_CLIENT, ALL, NULL, 0,
     "::1", 1},
    {"other_id", "application-id * blue\nuse os tcp_client *:*", ROLE_TCP_CLIENT, ALL, NULL, 0,
     "::1", 1},
    {"sdp", "use tcp connect *-a 2001:db8::/32:80", ROLE_TCP_CLIENT, 0, NULL, 0, "2001:db8::9", 80},
    {"sdp_other_program", "use tcp listen sshd *:*", ROLE_TCP_SERVER, ALL, "::1", 22, NULL, 0},
    {"as_saved", "\xef\xbb\xbf\tUSE\tOS TCP_Client * : 80 # why\r\n\r\n", ROLE_TCP_CLIENT, 0, NULL,
     0, "::1", 80},
    {"old_mac_lines", "# why\ruse os tcp_client *:80\r", ROLE_TCP_CLIENT, 0, NULL, 0, "::1", 80},
    {"error_means_kernel", "use vma tcp_client *:*\nuse", ROLE_TCP_CLIENT, 0, NULL, 0, "::1", 80},
};

TEST_EACH(chooses, choices)
{
    struct address local = at(row->local, row->local_port),
                   remote = at(row->remote, row->remote_port);

    load(row->rules);
    CHECK_EQ(rules_paths(row->roles, &local, &remote), row->want);
}

static const struct {
    const char *name, *rules;
    unsigned roles, want;
    const char *variable, *value;
} askers[] = {
    {"not_asked", "use vma tcp_client *:*", ROLE_TCP_CLIENT, LOCAL, NULL, NULL},
    {"use_sdp", "use sdp client * *:*", ROLE_TCP_CLIENT, ALL, NULL, NULL},
    {"use_both", "use both server * *:*", ROLE_TCP_SERVER, ALL, NULL, NULL},
    {"family", "", ROLE_TCP_CLIENT | ROLE_SDP, ALL, NULL, NULL},
    {"family_forbidden", "use tcp client * *:*", ROLE_TCP_CLIENT | ROLE_SDP, 0, NULL, NULL},
    {"simple", "", ROLE_TCP_CLIENT, ALL, "SIMPLE_LIBSDP", "1"},
    {"paths_named", "use sdp client * *:*", ROLE_TCP_CLIENT, LOCAL, "SHUNT_PATHS", "local"},
    {"rdma_off", "use sdp client * *:*", ROLE_TCP_CLIENT, LOCAL, "SHUNT_RDMA", "off"},
};

TEST_EACH(sdp_adds_rdma_beside_a_keeper, askers)
{
    struct address place = at("192.0.2.1", 80);
    char ticket[sizeof(struct keeper_ticket) + 1] = "";

    setenv("SHUNT_KEEPER", memset(ticket, 'a', sizeof ticket - 1), true);
    if (row->variable)
        setenv(row->variable, row->value, true);
    load(row->rules);
    CHECK_EQ(rules_paths(row->roles, &place, &place), row->want);
}

TEST(opt_in_and_application_id_from_vma)
{
    struct address named = at("::1", 80), other = at("::1", 81);

    setenv("VMA_OFFLOADED_SOCKETS", "0", true);
    setenv("VMA_APPLICATION_ID", "blue", true);
    load("application-id * blue\nuse vma tcp_server *:80");
    CHECK_EQ(rules_paths(ROLE_TCP_SERVER, &named, &other), ALL);
    CHECK_EQ(rules_paths(ROLE_TCP_SERVER, &other, &named), 0);
}

static unsigned taken, refused, refused_line;
static char refusal[256];

static void take(struct rule_reader *reader, const struct rule *rule)
{
    CHECK(rule->local.prefix <= 128 && rule->remote.prefix <= 128);
    CHECK(rule->local.low <= rule->local.high && rule->remote.low <= rule->remote.high);
    CHECK(__builtin_popcount(rule->role) == 1 && rule->role <= ROLE_UDP_CONNECT);
    pattern_matches(reader->program, "feed-a");
    place_holds(&rule->remote, &(struct address){.port = rule->remote.low});
    taken++;
}

static void refuse(struct rule_reader *reader, const char *cause)
{
    snprintf(refusal, sizeof refusal, "%s", cause);
    refused_line = reader->line;
    refused++;
}

/* The copy has no terminator or slack, so that a read past its end is caught. */
static void parse(const char *text, size_t size)
{
    char *copy = malloc(size ? size : 1);

    CHECK(copy);
    taken = refused = 0;
    rules_parse(&(struct rule_reader){.take = take, .refuse = refuse},
                (struct text){memcpy(copy, text, size), size});
    free(copy);
}

static const struct {
    const char *name, *line, *cause;
} errors[] = {
    {"statement", "uses os", "expected use, application-id or log, not \"uses\""},
    {"path", "use fast tcp_client *:*", "not \"fast\""},
    {"role", "use os tcp *:*", "expected a role"},
    {"no_role", "use os", "is missing"},
    {"no_program", "use sdp server *:80", "a program name, then an address"},
    {"host_name", "use os tcp_client localhost:80", "numeric address, not \"localhost\""},
    {"short_address", "use os tcp_client 192.0.2:80", "not \"192.0.2\""},
    {"prefix", "use os tcp_client 192.0.2.0/33:80", "up to 32, not \"33\""},
    {"no_port", "use os tcp_client 192.0.2.1", "up to 65535) is missing"},
    {"large_port", "use os tcp_client *:65536", "not \"65536\""},
    {"huge_port", "use os tcp_client *:18446744073709551617", "expected a port"},
    {"falling_ports", "use os tcp_client *:9-8", "not \"9-8\""},
    {"two_rules", "use os tcp_client *:80 use os", "not \"80 use os\""},
    {"three_places", "use os tcp_client *:1:*:2:*:3", "the end of the line"},
    {"log", "log min-level high", "not \"high\""},
    {"pasted", "use\xc2\xa0os tcp_client *:*", "no-break space"},
};

TEST_EACH(refuses, errors)
{
    char text[200];

    parse(text, (size_t)snprintf(text, sizeof text, "# one\r\n\r\n%s\r\nuse os tcp_client *:*",
                                 row->line));
    CHECK_EQ(refused, 1);
    CHECK_EQ(refused_line, 3);
    CHECK_EQ(taken, 1);
    if (!strstr(refusal, row->cause))
        FAIL("the cause is: %s", refusal);
}

/* Lines that are cut, spliced and sprinkled with the syntax's own characters. */
TEST(fuzz)
{
    static const char sprinkles[] = " \t:/-*[],#.?0189af\xef\xbb\xbf\xc2\xa0\0";
    const char *more = getenv("FUZZ_ROUNDS");
    unsigned seed = 1, total_taken = 0, total_refused = 0;

    for (long round = more ? atol(more) : 50000; round > 0; round--) {
        char text[512];
        size_t size = (size_t)sprintf(text, "%s", choices[rand_r(&seed) % COUNT_OF(choices)].rules);
        for (int edits = rand_r(&seed) % 4; edits >= 0 && size; edits--) {
            size_t place = (size_t)rand_r(&seed) % size;
            const char *other = errors[rand_r(&seed) % COUNT_OF(errors)].line;
            int how = rand_r(&seed) % 4;
            if (how == 0)
                memmove(text + place, text + place + 1, --size - place);
            else if (how == 1)
                size = place + (size_t)sprintf(text + place, "%s",
                                               other + (size_t)rand_r(&seed) % (strlen(other) + 1));
            else
                text[place] = sprinkles[rand_r(&seed) % sizeof sprinkles];
        }
        parse(text, size);
        unsigned first_taken = taken, first_refused = refused;
        total_taken += taken, total_refused += refused;

        for (size_t i = 0; i < size; i++)
            text[i] = (char)(text[i] >= 'a' && text[i] <= 'z' ? text[i] - 32
                             : text[i] == ' '                 ? '\t'
                                                              : text[i]);
        parse(text, size);
        CHECK_EQ(taken, first_taken);
        CHECK_EQ(refused, first_refused);
    }
    CHECK(total_taken > 1000 && total_refused > 1000);
}
