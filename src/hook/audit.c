/* The roads by which a program can get code that the audit has not seen, or reach libc's own I/O.
 */
#include <aio.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/shm.h>

#include "hook/hook.h"
#include "hook/tail.h"
#include "proc/audit.h"

/* The loader takes RTLD_NEXT, RUNPATH and $ORIGIN from the return address. */
TAIL_HOOK(dlsym, void *handle, const char *name, const void *unused, const void *caller)
{
    (void)unused;
    audit_note_lookup(handle, name, false, caller);
    return real(dlsym);
}

TAIL_HOOK(dlvsym, void *handle, const char *name, const char *version, const void *caller)
{
    (void)version;
    audit_note_lookup(handle, name, true, caller);
    return real(dlvsym);
}

static void note_open(const char *file, int flags)
{
    if (!file || (flags & RTLD_NOLOAD))
        return;
    if (flags & RTLD_DEEPBIND)
        audit_note_calls("the program loaded a library with RTLD_DEEPBIND");
    audit_note_load();
}

TAIL_HOOK(dlopen, const char *file, int flags)
{
    note_open(file, flags);
    return real(dlopen);
}

TAIL_HOOK(dlmopen, Lmid_t space, const char *file, int flags)
{
    if (space != LM_ID_BASE)
        audit_note_calls("the program loaded a library with a libc of its own, by dlmopen");
    note_open(file, flags);
    return real(dlmopen);
}

HOOK int dlclose(void *handle)
{
    audit_note_unload();
    int result = real(dlclose)(handle);
    audit_note_unload();
    return result;
}

HOOK void *mmap(void *address, size_t size, int protection, int flags, int fd, off_t offset)
{
    audit_note_protection(protection);
    return real(mmap)(address, size, protection, flags, fd, offset);
}

HOOK void *mmap64(void *address, size_t size, int protection, int flags, int fd, off_t offset)
{
    return mmap(address, size, protection, flags, fd, offset);
}

HOOK int mprotect(void *address, size_t size, int protection)
{
    audit_note_protection(protection);
    return real(mprotect)(address, size, protection);
}

HOOK int pkey_mprotect(void *address, size_t size, int protection, int key)
{
    audit_note_protection(protection);
    return real(pkey_mprotect)(address, size, protection, key);
}

HOOK void *shmat(int id, const void *address, int flags)
{
    audit_note_protection(flags & SHM_EXEC ? PROT_EXEC : 0);
    return real(shmat)(id, address, flags);
}

/* libc's own threads carry these out. Most programs give them only files. */
static void note_request(int fd)
{
    if (sys_cookie(fd))
        audit_note_calls("the program uses POSIX asynchronous I/O on a socket");
}

#define AIO_HOOKS(suffix)                                                                \
    HOOK int aio_read##suffix(struct aiocb##suffix *request)                             \
    {                                                                                    \
        note_request(request->aio_fildes);                                               \
        return real(aio_read##suffix)(request);                                          \
    }                                                                                    \
    HOOK int aio_write##suffix(struct aiocb##suffix *request)                            \
    {                                                                                    \
        note_request(request->aio_fildes);                                               \
        return real(aio_write##suffix)(request);                                         \
    }                                                                                    \
    HOOK int lio_listio##suffix(int mode, struct aiocb##suffix *const list[], int count, \
                                struct sigevent *event)                                  \
    {                                                                                    \
        for (int i = 0; i < count; i++)                                                  \
            if (list[i] && list[i]->aio_lio_opcode != LIO_NOP)                           \
                note_request(list[i]->aio_fildes);                                       \
        return real(lio_listio##suffix)(mode, list, count, event);                       \
    }

AIO_HOOKS()
AIO_HOOKS(64)
