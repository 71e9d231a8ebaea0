#include "cli/preload.h"

#include <elf.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "base/text.h"
#include "cli/command.h"

#define LIBRARY "libshunt.so"
#define INTERPRETERS_MOST 4 /* the kernel's limit on scripts that run scripts */

char *preload_find(const char *name)
{
    static const char *const folders[] = {".", SHUNT_BIN_TO_LIB};
    char *self = realpath("/proc/self/exe", NULL), *found = NULL;

    for (size_t i = 0; self && !found && i < COUNT_OF(folders); i++) {
        char *path = format("%.*s/%s/%s", (int)(strrchr(self, '/') - self), self, folders[i], name);
        found = realpath(path, NULL);
        free(path);
    }
    free(self);
    return found;
}

static void append(const char *variable, const char *item)
{
    const char *old = getenv(variable);
    char *value = old && *old ? format("%s:%s", old, item) : format("%s", item);
    setenv(variable, value, true);
    free(value);
}

static bool is_preloaded(void)
{
    const char *list = getenv("LD_PRELOAD");
    for (const char *at = list; at && (at = strstr(at, LIBRARY)); at++)
        if ((at == list || strchr("/: ", at[-1])) && strchr(": ", at[strlen(LIBRARY)]))
            return true;
    return false;
}

/* Shunt goes last: it stands in for the kernel, so other preloads still see every call. */
void preload_library(void)
{
    if (is_preloaded())
        return;
    char *path = preload_find(LIBRARY);
    if (!path)
        fail(EXIT_FAILURE, LIBRARY " is neither beside this program nor in " SHUNT_BIN_TO_LIB);
    if (strchr(path, ':'))
        fail(EXIT_FAILURE, "the loader cannot take %s: move it to a path without a colon", path);

    /* LD_PRELOAD is also split at spaces, and the search path is not. */
    if (strchr(path, ' ')) {
        *strrchr(path, '/') = '\0';
        append("LD_LIBRARY_PATH", path);
        append("LD_PRELOAD", LIBRARY);
    } else {
        append("LD_PRELOAD", path);
    }
    free(path);
}

static char *search_path(const char *program)
{
    const char *folders = getenv("PATH");
    struct text rest = text_of(folders ? folders : "/bin:/usr/bin");

    while (!strchr(program, '/') && rest.at) {
        struct text folder = text_cut(&rest, ':');
        char *path =
            format("%.*s%s%s", (int)folder.size, folder.at, folder.size ? "/" : "", program);
        struct stat file;
        if (stat(path, &file) == 0 && S_ISREG(file.st_mode) && access(path, X_OK) == 0)
            return path;
        free(path);
    }
    return format("%s", program);
}

static const char *privilege_obstacle(const char *path, const struct stat *file)
{
    struct statvfs mount;

    if (statvfs(path, &mount) != 0 || (mount.f_flag & ST_NOSUID))
        return NULL;
    if ((file->st_mode & S_ISUID) && file->st_uid != getuid())
        return "is setuid";
    if ((file->st_mode & S_ISGID) && file->st_gid != getgid())
        return "is setgid";
    if (getuid() != 0 && getxattr(path, "security.capability", NULL, 0) > 0)
        return "has file capabilities";
    return NULL;
}

/* The loader itself has no interpreter either, but it has a name. */
static bool has_soname(int fd, const Elf64_Phdr *dynamic)
{
    Elf64_Dyn entries[64] = {0};
    ssize_t size =
        pread(fd, entries, min_u64(dynamic->p_filesz, sizeof entries), (off_t)dynamic->p_offset);

    for (ssize_t i = 0; i < size / (ssize_t)sizeof *entries; i++)
        if (entries[i].d_tag == DT_SONAME)
            return true;
    return false;
}

static bool has_go_note(int fd, const Elf64_Phdr *notes)
{
    static const char build_id[] = "\4\0\0\0Go\0"; /* its type and owner */
    char bytes[1024];
    ssize_t size = pread(fd, bytes, min_u64(notes->p_filesz, sizeof bytes), (off_t)notes->p_offset);

    return size > 0 && memmem(bytes, (size_t)size, build_id, sizeof build_id);
}

static const char *elf_obstacle(int fd, const Elf64_Ehdr *header)
{
    bool dynamic = false;
    Elf64_Phdr part;

    if (header->e_ident[EI_CLASS] != ELFCLASS64)
        return "is a 32-bit program";
    for (size_t i = 0; i < header->e_phnum; i++) {
        if (pread(fd, &part, sizeof part, (off_t)(header->e_phoff + i * sizeof part)) !=
            sizeof part)
            return NULL;
        if (part.p_type == PT_NOTE && has_go_note(fd, &part))
            return "is written in Go, which goes round libc";
        dynamic |= part.p_type == PT_INTERP || (part.p_type == PT_DYNAMIC && has_soname(fd, &part));
    }
    return dynamic ? NULL : "is statically linked";
}

static const char *file_obstacle(const char *path, int depth)
{
    union {
        Elf64_Ehdr elf;
        char text[256];
    } head = {0};
    struct stat file;

    if (stat(path, &file) != 0 || !S_ISREG(file.st_mode))
        return NULL;
    const char *obstacle = privilege_obstacle(path, &file);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return obstacle;
    if (read(fd, &head, sizeof head - 1) > 2 && !memcmp(head.text, "#!", 2)) {
        char *interpreter = head.text + 2 + strspn(head.text + 2, " \t");
        interpreter[strcspn(interpreter, " \t\n")] = '\0';
        obstacle = depth < INTERPRETERS_MOST && file_obstacle(interpreter, depth + 1)
                       ? "has a static, privileged or Go interpreter"
                       : NULL;
    } else if (!obstacle && !memcmp(head.text, ELFMAG, SELFMAG)) {
        obstacle = elf_obstacle(fd, &head.elf);
    }
    close(fd);
    return obstacle;
}

const char *preload_obstacle(const char *program)
{
    char *path = search_path(program);
    const char *obstacle = file_obstacle(path, 0);
    free(path);
    return obstacle;
}
