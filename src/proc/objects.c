#include "proc/objects.h"

#include <sys/auxv.h>
#include <sys/uio.h>

#include "base/real.h"
#include "base/sys.h"

#define VERSION_HIDDEN 0x8000

bool memory_copy(void *to, uintptr_t from, size_t size)
{
    struct iovec local = {to, size}, remote = {(void *)from, size};
    long tid = sys(gettid);
    return sys(process_vm_readv, tid, &local, 1, &remote, 1, 0) == (long)size;
}

static bool is_program(const struct link_map *map)
{
    return !map->l_prev;
}

static struct object_headers headers_from(const struct link_map *map, const ElfW(Ehdr) * header)
{
    if (is_program(map))
        return (struct object_headers){getauxval(AT_PHDR), getauxval(AT_PHNUM)};
    if (header->e_ident[EI_MAG0] != ELFMAG0 || header->e_ident[EI_MAG1] != ELFMAG1)
        return (struct object_headers){0};
    return (struct object_headers){map->l_addr + header->e_phoff, header->e_phnum};
}

struct object_headers object_headers(const struct link_map *map)
{
    ElfW(Ehdr) header = {0};

    memory_copy(&header, map->l_addr, sizeof header);
    return headers_from(map, &header);
}

static bool object_holds(const struct link_map *map, const void *code)
{
    struct object_headers headers = headers_from(map, (const void *)map->l_addr);
    const ElfW(Phdr) *segment = (const void *)headers.at;

    for (size_t i = 0; i < headers.count; i++, segment++)
        if (segment->p_type == PT_LOAD &&
            (uintptr_t)code - map->l_addr - segment->p_vaddr < segment->p_memsz)
            return true;
    return false;
}

/* A preloaded library and the objects around it, up to libc, are never unmapped. */
static const struct link_map *library_map(void)
{
    const struct link_map *map = _r_debug.r_map;

    while (map->l_ld != _DYNAMIC)
        map = map->l_next;
    return map;
}

bool object_precedes_library(const void *code)
{
    for (const struct link_map *map = library_map()->l_prev; map; map = map->l_prev)
        if (object_holds(map, code))
            return true;
    return false;
}

static const void *dynamic_table(const struct link_map *map, ElfW(Sxword) tag)
{
    for (const ElfW(Dyn) *entry = map->l_ld; entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag == tag) /* the loader cannot relocate a read-only dynamic section */
            return (char *)entry->d_un.d_ptr + (entry->d_un.d_ptr < map->l_addr ? map->l_addr : 0);
    return NULL;
}

static bool same_name(const char *a, const char *b)
{
    while (*a && *a == *b)
        a++, b++;
    return *a == *b;
}

static void *object_function(const struct link_map *map, const char *name)
{
    const uint32_t *table = dynamic_table(map, DT_GNU_HASH);
    uint32_t hash = 5381;

    if (!table || !table[0])
        return NULL;
    for (const char *letter = name; *letter; letter++)
        hash = hash * 33 + (uint8_t)*letter;

    const uint32_t *buckets = table + 4 + table[2] * 2, *chain = buckets + table[0];
    const ElfW(Sym) *symbols = dynamic_table(map, DT_SYMTAB);
    const ElfW(Versym) *versions = dynamic_table(map, DT_VERSYM);
    const char *names = dynamic_table(map, DT_STRTAB);
    for (uint32_t i = buckets[hash % table[0]]; i; i = chain[i - table[1]] & 1 ? 0 : i + 1)
        if (ELF64_ST_TYPE(symbols[i].st_info) == STT_FUNC && symbols[i].st_shndx != SHN_UNDEF &&
            !(versions && versions[i] & VERSION_HIDDEN) &&
            same_name(names + symbols[i].st_name, name))
            return (void *)(map->l_addr + symbols[i].st_value);
    return NULL;
}

void *real_find(const char *name, void **cache)
{
    void *function = NULL;

    for (const struct link_map *map = library_map()->l_next; map && !function; map = map->l_next)
        function = object_function(map, name);
    store_relaxed(cache, function);
    return function;
}

bool object_is_hook(const char *name)
{
    return object_function(library_map(), name);
}
