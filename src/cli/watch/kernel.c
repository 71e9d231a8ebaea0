#include "cli/watch/kernel.h"

#include <dirent.h>
#include <inttypes.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/text.h"
#include "cli/command.h"
#include "shunt.h"

#define PATH_ROOM 64

struct kernel_socket {
    uint64_t inode, drops;
    struct address local, peer;
    unsigned state, unread, unsent;
    bool ipv6;
};

/* The sockets of one network namespace, by inode. */
struct kernel_table {
    struct kernel_socket *sockets;
    size_t count;
};

static const char *proc_path(char path[PATH_ROOM], pid_t pid, const char *name)
{
    snprintf(path, PATH_ROOM, "/proc/%d/%s", pid, name);
    return path;
}

FILE *proc_open(pid_t pid, const char *name)
{
    return fopen(proc_path((char[PATH_ROOM]){0}, pid, name), "re");
}

static uint64_t proc_inode(pid_t pid, const char *name)
{
    struct stat file;
    return stat(proc_path((char[PATH_ROOM]){0}, pid, name), &file) == 0 ? file.st_ino : 0;
}

static const char *proc_read(pid_t pid, const char *name, char *text, size_t room)
{
    FILE *file = proc_open(pid, name);

    text[file ? fread(text, 1, room - 1, file) : 0] = '\0';
    if (file)
        fclose(file);
    return text;
}

long proc_status(pid_t pid, const char *label)
{
    FILE *file = proc_open(pid, "status");
    char line[256];
    long value = -1;

    while (file && value < 0 && fgets(line, sizeof line, file))
        if (!strncmp(line, label, strlen(label)) && strchr(line, '\t'))
            value = atol(strrchr(line, '\t'));
    if (file)
        fclose(file);
    return value;
}

static bool read_entry(pid_t pid, struct proc_entry *entry)
{
    char text[1024];
    const char *open = strchr(proc_read(pid, "stat", text, sizeof text), '(');
    const char *close = strrchr(text, ')');

    *entry = (struct proc_entry){.pid = pid};
    if (!open || !close)
        return false;
    snprintf(entry->name, sizeof entry->name, "%.*s", (int)(close - open - 1), open + 1);

    /* Fields are numbered as in proc(5). */
    struct text rest = text_of(close + 1);
    for (int field = 3; field <= 22; field++) {
        uint64_t number = strtoull(text_word(&rest).at, NULL, 10);
        if (field == 4)
            entry->parent = (pid_t)number;
        entry->started = number;
    }
    return true;
}

size_t proc_list(struct proc_entry **entries)
{
    DIR *folder = opendir("/proc");
    size_t count = 0;

    if (!folder)
        fail(EXIT_FAILURE, "cannot list /proc: %m");
    *entries = NULL;
    for (struct dirent *item; (item = readdir(folder));) {
        struct proc_entry entry;
        pid_t pid = atoi(item->d_name);
        if (pid > 0 && read_entry(pid, &entry))
            *append(*entries, count) = entry;
    }
    closedir(folder);
    return count;
}

bool proc_is_named(const struct proc_entry *entry, const char *name)
{
    char program[4096];

    proc_read(entry->pid, "cmdline", program, sizeof program);
    return !strcmp(name, entry->name) || !strcmp(name, program) || !strcmp(name, basename(program));
}

/* "0100007F:1F90": words of the address as they lie in memory, then the port. */
static struct address parse_address(struct text text)
{
    struct text digits = text_cut(&text, ':');
    struct address address = {.port = text.at ? (uint16_t)strtoul(text.at, NULL, 16) : 0};
    size_t words = min_u64(digits.size / 8, 4);

    address.ip.s6_addr16[5] = 0xffff;
    for (size_t i = 0; i < words; i++) {
        char word[9];
        text_copy((struct text){digits.at + 8 * i, 8}, word, sizeof word);
        address.ip.s6_addr32[4 - words + i] = (uint32_t)strtoul(word, NULL, 16);
    }
    return address;
}

static void read_sockets(pid_t pid, const char *name, struct kernel_table *table)
{
    FILE *file = proc_open(pid, name);
    char line[512];

    while (file && fgets(line, sizeof line, file)) {
        struct text rest = text_of(line), field[13];
        for (size_t i = 0; i < COUNT_OF(field); i++)
            field[i] = text_word(&rest);
        uint64_t inode = strtoull(field[9].at, NULL, 10);
        char *unread;
        if (!inode)
            continue;
        struct kernel_socket *socket = append(table->sockets, table->count);
        *socket = (struct kernel_socket){
            .inode = inode,
            .drops = strstr(name, "udp") ? strtoull(field[12].at, NULL, 10) : 0,
            .local = parse_address(field[1]),
            .peer = parse_address(field[2]),
            .state = (unsigned)strtoul(field[3].at, NULL, 16),
            .unsent = (unsigned)strtoul(field[4].at, &unread, 16),
            .ipv6 = strchr(name, '6') != NULL,
        };
        socket->unread = (unsigned)strtoul(unread + 1, NULL, 16);
    }
    if (file)
        fclose(file);
}

static int by_inode(const void *a, const void *b)
{
    return compare_numbers(*(const uint64_t *)a, *(const uint64_t *)b);
}

/* These files show the process's own namespace, which sock_diag would need privileges to enter. */
static struct kernel_table read_table(pid_t pid)
{
    static const char *const names[] = {"net/tcp", "net/tcp6", "net/udp", "net/udp6"};
    struct kernel_table table = {0};

    for (size_t i = 0; i < COUNT_OF(names); i++)
        read_sockets(pid, names[i], &table);
    sort(table.sockets, table.count, by_inode);
    return table;
}

static void describe(struct process_reading *process, const struct kernel_table *table)
{
    each_socket (socket, process) {
        char name[32];
        snprintf(name, sizeof name, "fd/%d", socket->stats.fd);
        socket->inode = proc_inode(process->pid, name);
        const struct kernel_socket *found =
            search(&socket->inode, table->sockets, table->count, by_inode);
        if (!found) {
            socket->state = socket->stats.peer.port ? TCP_ESTABLISHED : TCP_CLOSE;
            continue;
        }
        socket->stats.local = found->local;
        socket->stats.peer = found->peer;
        /* A fast path may have the kernel drop its copies, which the library sorts out. */
        if (socket->stats.path == SHUNT_PATH_KERNEL && found->drops > socket->stats.kernel_drops)
            socket->stats.drops += found->drops - socket->stats.kernel_drops;
        socket->state = (uint8_t)found->state;
        socket->unread = found->unread;
        socket->unsent = found->unsent;
        socket->ipv6 = found->ipv6;
    }
}

void kernel_describe(struct survey *survey)
{
    bool *done = must(calloc(survey->count + 1, sizeof *done));

    each_process (process, survey)
        process->network = proc_inode(process->pid, "ns/net");
    each_process (first, survey) {
        if (done[first - survey->processes] || !first->socket_count)
            continue;
        struct kernel_table table = read_table(first->pid);
        each_process (process, survey)
            if (process->network == first->network && !done[process - survey->processes]) {
                describe(process, &table);
                done[process - survey->processes] = true;
            }
        free(table.sockets);
    }
    free(done);
}
