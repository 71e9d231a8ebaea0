#include "base/words.h"

#include <arpa/inet.h>
#include <stdio.h>

struct words ip_words(const struct in6_addr *ip)
{
    struct words words;
    bool ipv4 = IN6_IS_ADDR_V4MAPPED(ip);

    inet_ntop(ipv4 ? AF_INET : AF_INET6, &ip->s6_addr[ipv4 ? 12 : 0], words.text, sizeof words);
    return words;
}

struct words address_words(const struct address *address)
{
    struct words words = ip_words(&address->ip);
    char ip[INET6_ADDRSTRLEN], port[8] = "*";

    snprintf(ip, sizeof ip, "%.45s", address_is_any(address) ? "*" : words.text);
    if (address->port)
        snprintf(port, sizeof port, "%u", address->port);
    snprintf(words.text, sizeof words, strchr(ip, ':') ? "[%s]:%s" : "%s:%s", ip, port);
    return words;
}
