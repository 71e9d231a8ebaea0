#include "path/shm.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <unistd.h>

#include "base/sys.h"
#include "control/stats.h"

static int seal(int fd, long error, int seals)
{
    if (!error)
        error = sys(fcntl, fd, F_ADD_SEALS, seals);
    if (error)
        sys(close, fd);
    return error ? (int)error : fd;
}

static int create(const char *name, size_t size, int seals)
{
    int fd = (int)sys(memfd_create, name, MFD_ALLOW_SEALING);

    return fd < 0 ? fd : seal(fd, sys(ftruncate, fd, size), F_SEAL_SHRINK | F_SEAL_GROW | seals);
}

int shm_create(const char *name, size_t size)
{
    return create(name, size, F_SEAL_SEAL);
}

int shm_publish(const char *name, size_t size, void **pages)
{
    int fd = create(name, size, 0);

    *pages = shm_map(fd, size, true);
    return fd < 0 ? fd : seal(fd, *pages ? 0 : -ENOMEM, F_SEAL_FUTURE_WRITE | F_SEAL_SEAL);
}

void *shm_map(int fd, size_t size, bool writable)
{
    long seals = sys(fcntl, fd, F_GET_SEALS);
    struct stat file = {0};
    struct statfs system = {0};

    /* Huge pages can run out at a fault. */
    if (seals < 0 || !(seals & F_SEAL_SHRINK) || sys(fstat, fd, &file) < 0 ||
        (size_t)file.st_size != size || sys(fstatfs, fd, &system) < 0 ||
        system.f_type != TMPFS_MAGIC)
        return NULL;

    long pages = sys(mmap, NULL, size, PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED, fd, 0);
    if (pages < 0)
        return NULL;
    sys(madvise, pages, size, MADV_DONTDUMP);
    fetch_add(&stats.shared_bytes, size);
    return (void *)pages;
}

void shm_unmap(const void *pages, size_t size)
{
    sys(munmap, pages, size);
    fetch_sub(&stats.shared_bytes, size);
}

bool shm_populate(void *pages, size_t size)
{
    uintptr_t start = (uintptr_t)pages & ~((uintptr_t)getpagesize() - 1);

    return sys(madvise, start, (uintptr_t)pages + size - start, MADV_POPULATE_WRITE) == 0;
}

void shm_discard(void *pages, size_t size)
{
    uintptr_t mask = (uintptr_t)getpagesize() - 1;
    uintptr_t start = ((uintptr_t)pages + mask) & ~mask, end = ((uintptr_t)pages + size) & ~mask;

    if (start < end)
        sys(madvise, start, end - start, MADV_REMOVE);
}
