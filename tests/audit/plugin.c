/* Code with a system call of its own, built once for each NUMBER. Even without optimisation, the
 * number is a constant beside the instruction. */
#include <stddef.h>
#include <sys/syscall.h>

__attribute__((visibility("default"))) long own_call(long fd, void *buffer, size_t size)
{
#if defined(__x86_64__)
    long result;
    __asm__ volatile("mov %1, %%eax; syscall"
                     : "=&a"(result)
                     : "i"(NUMBER), "D"(fd), "S"(buffer), "d"(size)
                     : "rcx", "r11", "memory");
#else
    register long result __asm__("x0") = fd, x1 __asm__("x1") = (long)buffer,
                         x2 __asm__("x2") = size;
    __asm__ volatile("mov x8, %1; svc 0"
                     : "+r"(result)
                     : "i"(NUMBER), "r"(x1), "r"(x2)
                     : "x8", "memory");
#endif
    return result;
}
