#include "support/path.h"

#include "support/ends.h"

static bool variable_is(const char *name, const char *value)
{
    const char *found = getenv(name);
    return found && strcmp(found, value) == 0;
}

bool shunt_on_one_end(void)
{
    return variable_is("TEST_SHUNT", "client") || variable_is("TEST_SHUNT", "server");
}

bool under_shunt(void)
{
    return variable_is("TEST_SHUNT", "both") ||
           variable_is("TEST_SHUNT", is_client() ? "client" : "server");
}

enum shunt_path expected_path(void)
{
    if (!under_shunt())
        return SHUNT_PATH_KERNEL;
    if (variable_is("TEST_PATH", "wire"))
        return SHUNT_PATH_WIRE;
    if (shunt_on_one_end())
        return SHUNT_PATH_KERNEL;
    return variable_is("TEST_PATH", "rdma") ? SHUNT_PATH_RDMA : SHUNT_PATH_LOCAL;
}

bool fast_expected(void)
{
    return expected_path() != SHUNT_PATH_KERNEL;
}

struct shunt_info info_of(int fd)
{
    struct shunt_info info = {0};
    if (under_shunt())
        OK(shunt_info(fd, &info));
    return info;
}

void promote(int fd)
{
    shunt_promote(fd, fast_expected() ? PATIENCE_MS : 0);
    struct shunt_info info = info_of(fd);
    if (info.path != expected_path())
        FAIL("descriptor %d is on path %u, expected %u (reason \"%s\")", fd, info.path,
             expected_path(), info.reason);
}

void promote_pair(int a, int b)
{
    shunt_promote(a, 0);
    promote(b);
    promote(a);
    prove_fast(a, b);
}

bool went_fast_both_ways(int fd, const struct shunt_info *before, uint64_t began)
{
    struct shunt_info now = info_of(fd);
    bool sent = now.sent.fast_bytes > before->sent.fast_bytes;
    bool received = now.received.fast_bytes > before->received.fast_bytes;
    if (!fast_expected() || (sent && received))
        return true;
    if (clock_now() - began > PATIENCE_MS / 2 * MILLISECOND)
        FAIL("descriptor %d %s nothing by the fast path (path %u, reason \"%s\")", fd,
             sent ? "receives" : "sends", now.path, now.reason);
    return false;
}

static void pass_byte(int from, int to)
{
    char byte = '?';
    CHECK_EQ(write(from, &byte, 1), 1);
    WAIT_UNTIL(recv(to, &byte, 1, MSG_DONTWAIT) == 1);
    CHECK_EQ(byte, '?');
}

void prove_fast(int a, int b)
{
    struct shunt_info before = info_of(a);
    uint64_t began = clock_now();
    do {
        pass_byte(a, b);
        pass_byte(b, a);
    } while (!went_fast_both_ways(a, &before, began));
}

void await_reason(int fd, const char *reason)
{
    if (!under_shunt())
        return;
    uint64_t deadline = clock_now() + PATIENCE_MS * MILLISECOND;
    struct shunt_info info = info_of(fd);
    for (; strcmp(info.reason, reason) != 0 && clock_now() < deadline; info = info_of(fd))
        sleep_ms(1);
    CHECK_STR(info.reason, reason);
    CHECK_EQ(info.path, SHUNT_PATH_KERNEL);
}

/* The ticket begins with the name of the keeper's socket. */
void kill_keeper(void)
{
    if (under_shunt())
        shell("kill -9 $(ss -Hxlp src @shunt-keeper-%.16s | grep -oP 'pid=\\K[0-9]+')",
              getenv("SHUNT_KEEPER"));
}
