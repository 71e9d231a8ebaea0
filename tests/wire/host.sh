#!/bin/bash
# host.sh NUMBER COMMAND...: runs a command on a host of its own. The host's eth0 has the addresses
# 10.7.0.NUMBER and fd07::NUMBER, and is plugged into a bridge in the caller's network namespace,
# which must be a private one. $SWITCH_PID is a process there, in which the port is portNUMBER.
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

echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
ip -batch - <<END
link set lo up
link add eth0 address 2:7:0:0:0:$number numrxqueues ${HOST_QUEUES:-1} type veth \
    peer name port$number numtxqueues ${HOST_QUEUES:-1} netns $SWITCH_PID
address add 10.7.0.$number/24 dev eth0
address add fd07::$number/64 dev eth0
link set eth0 up
route add 224.0.0.0/4 dev eth0
END
nsenter --target "$SWITCH_PID" --net ip link set "port$number" master switch up

# The kernel may take a second to notice the carrier, unless it is asked about the link.
nsenter --target "$SWITCH_PID" --net ip link show "port$number" >/dev/null
ip link show eth0 >/dev/null
exec "$@"
