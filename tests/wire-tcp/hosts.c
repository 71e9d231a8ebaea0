#include "hosts.h"

void on_switch(const char *command)
{
    shell("nsenter --target %s --net sh -ec '%s'", getenv("SWITCH_PID"), command);
}

void stop_offloads(void)
{
    shell("ethtool -K eth0 tso off >/dev/null");
}

void transfer_both_ways(int fd, size_t size)
{
    for (int turn = 0; turn < 2; turn++)
        (turn == is_server() ? send_pattern : recv_pattern)(fd, 0, size);
    meet();
}

void prove_wire(int fd)
{
    ends_promote(fd);
    ends_prove_fast(fd);
}

long stat_number(const char *name)
{
    char path[] = "/tmp/shunt-stat-XXXXXX", text[16384], key[64];
    int file = OK(mkstemp(path));

    shell("%s stat --json %d >%s; rm %s", SHUNT_PROGRAM, getpid(), path, path);
    text[OK(read(file, text, sizeof text - 1))] = '\0';
    close(file);
    snprintf(key, sizeof key, "\"%s\":", name);
    const char *found = strstr(text, key);
    if (!found)
        FAIL("no %s in %s", key, text);
    return strtol(found + strlen(key), NULL, 10);
}
