/* Promotes a connection before its first message, and shows which path carried an echo.
 *
 *     cc echo.c -o echo && ./echo && shunt run -- ./echo
 */
#include <err.h>
#include <inttypes.h>
#include <netinet/in.h>
#include <shunt.h>
#include <stdio.h>
#include <unistd.h>

static void pass(int from, int to)
{
    char message[64] = "hello";

    if (send(from, message, sizeof message, 0) != sizeof message ||
        recv(to, message, sizeof message, MSG_WAITALL) != sizeof message)
        err(1, "echo");
}

int main(void)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct sockaddr *name = (struct sockaddr *)&address;
    socklen_t size = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0), client = socket(AF_INET, SOCK_STREAM, 0);

    if (bind(listener, name, size) || listen(listener, 1) || getsockname(listener, name, &size) ||
        connect(client, name, size))
        err(1, "connect");
    int server = accept(listener, NULL, NULL);

    /* Without Shunt these fail, and the program goes on. */
    shunt_set_spin(50);
    shunt_promote(server, 0);
    shunt_promote(client, 1000);
    shunt_promote(server, 1000);

    for (int i = 0; i < 1000; i++) {
        pass(client, server);
        pass(server, client);
    }

    struct shunt_info info;
    if (!shunt_present() || shunt_info(client, &info) != 0)
        puts("Shunt is not here: the kernel carried everything");
    else if (info.path == SHUNT_PATH_KERNEL)
        printf("on the kernel: %s\n", info.reason);
    else
        printf("promoted: %" PRIu64 " of 1000 messages went fast\n", info.sent.fast_messages);
    return 0;
}
