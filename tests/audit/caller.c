/* A library with no system call of its own, which the way that it binds can lead to libc's. */
#include <dlfcn.h>
#include <unistd.h>

#pragma GCC visibility push(default)

long call_write(int fd, void *buffer, size_t size)
{
    return write(fd, buffer, size);
}

long call_read(int fd, void *buffer, size_t size)
{
    return read(fd, buffer, size);
}

/* Not a tail call, which would make it the program's own lookup. */
void *next_function(const char *name)
{
    void *volatile function = dlsym(RTLD_NEXT, name);
    return function;
}
