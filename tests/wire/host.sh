#!/bin/bash
# host.sh NUMBER COMMAND...: runs a command on host 1 or 2, which it makes. The host's eth0 has the
# addresses 10.7.0.NUMBER and fd07::NUMBER, and leads to a bridge in the caller's network namespace,
# which must be a private one. $SWITCH_PID is a process there, and the bridge's port is portNUMBER.
#
# HOST_LINK says what eth0 is: veth (the default), queues (a veth with four), tun, vlan or bond.
set -euo pipefail
number=$1
shift
PATH=$PATH:/usr/sbin:/sbin

if [[ ${ON_HOST:-} != "$number" ]]; then
    if [[ $(readlink /proc/self/ns/net) == "$(readlink /proc/1/ns/net)" ]]; then
        echo "host.sh: run this in a private network namespace" >&2
        exit 1
    fi
    ip link add switch up type bridge mcast_snooping 0 2>/dev/null || true
    ON_HOST=$number SWITCH_PID=$PPID exec unshare --net "$0" "$number" "$@"
fi
unset ON_HOST
address=2:7:0:0:0:$number

# cable NAME PORT [QUEUES]. The kernel may take a second to notice a carrier, unless it is asked.
cable() {
    ip link add "$1" up address "$address" numrxqueues "${3:-1}" type veth \
        peer name "$2" numtxqueues "${3:-1}" netns "$SWITCH_PID"
    printf 'link set %s master switch up\nlink show %s\n' "$2" "$2" |
        nsenter --target "$SWITCH_PID" --net ip -batch - >/dev/null
    ip link show "$1" >/dev/null
}

echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
case ${HOST_LINK:-veth} in
veth) cable eth0 "port$number" ;;
queues) cable eth0 "port$number" 4 ;;
tun)
    cable under "port$number"
    ip address add "10.6.0.$number/24" dev under
    ip tuntap add eth0 mode tun
    env -u LD_PRELOAD socat -lf /dev/null TUN,tun-name=eth0,iff-no-pi \
        "IP4-DATAGRAM:10.6.0.$((3 - number)):253,bind=10.6.0.$number" &
    ip link set eth0 up
    until ip link show eth0 | grep -q LOWER_UP; do sleep 0.01; done
    ;;
vlan)
    cable under "port$number"
    ip link add eth0 link under type vlan id 7
    ip link add eth1 up link under type vlan id 8
    ip address add "10.7.0.$number/24" dev eth1 metric 100
    ;;
bond)
    ip link add eth0 address "$address" type bond mode active-backup
    for leg in port spare; do
        cable "$leg" "$leg$number"
        ip -batch - <<<"link set $leg down"$'\n'"link set $leg master eth0"
        ip link show "$leg" >/dev/null
    done
    ;;
esac
ip -batch - >/dev/null <<END
link set lo up
address add 10.7.0.$number/24 dev eth0
address add fd07::$number/64 dev eth0
link set eth0 up
link show eth0
route add 224.0.0.0/4 dev eth0
route add multicast ff15::/16 dev eth0 table local
END
exec "$@"
