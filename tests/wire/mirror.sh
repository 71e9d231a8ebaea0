#!/bin/bash
# mirror.sh: gives the caller's private network namespace an eth0 that leads back to itself. What is
# sent to 10.7.0.2 or fd07::2 arrives at 10.7.0.1 or fd07::1 as if from there, so that one program
# can hold both ends of a flow that crosses the wire. Swapping addresses leaves checksums right.
set -euo pipefail
[[ $(readlink /proc/self/ns/net) != "$(readlink /proc/1/ns/net)" ]]

ip -batch - >/dev/null <<END
link add eth0 up address 2:7:0:0:0:1 type veth peer name mirror
link set mirror up
link show mirror
link show eth0
address add 10.7.0.1/24 dev eth0
address add fd07::1/64 dev eth0 nodad
neighbour add 10.7.0.2 lladdr 2:7:0:0:0:1 dev eth0
neighbour add fd07::2 lladdr 2:7:0:0:0:1 dev eth0
END
echo 0 | tee /proc/sys/net/ipv4/icmp_ratemask /proc/sys/net/ipv6/icmp/ratelimit >/dev/null
echo >/proc/sys/net/ipv6/icmp/ratemask

# The numbers are the places, in bits, of the addresses' last halfwords: in the packet, and in the
# one that an ICMP error quotes.
nft -f - <<END
table netdev mirror {
    chain back {
        type filter hook ingress device mirror priority 0; policy drop;
        ip protocol icmp @nh,336,16 set 1 @nh,368,16 set 2
        ip daddr 10.7.0.2 ip saddr set 10.7.0.2 ip daddr set 10.7.0.1 fwd to mirror
        ip6 nexthdr icmpv6 @nh,560,16 set 1 @nh,688,16 set 2
        ip6 daddr fd07::2 ip6 saddr set fd07::2 ip6 daddr set fd07::1 fwd to mirror
    }
}
END
