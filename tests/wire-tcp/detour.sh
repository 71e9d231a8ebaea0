#!/bin/bash
# detour.sh SHUNT COMMAND...: runs a test that was written for loopback, on the wire path. In a new
# network namespace, what is sent to 127.0.0.1 leaves by one end of a veth pair and enters by the
# other. Nothing there waits for a delayed ACK or for the congestion window. The segments that a
# hand-back replays are raw packets, and take the loopback device as on any host.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
[[ ${TEST_NETWORK:-} ]] || TEST_NETWORK=new exec unshare --net "$0" "$@"
[[ $TEST_NETWORK == new && $(ip -oneline link show up) == "" ]]

sysctl -qw net.ipv4.conf.all.{route_localnet=1,accept_local=1} net.ipv4.tcp_congestion_control=reno \
    net.ipv6.conf.default.disable_ipv6=1
ip -batch - >/dev/null <<END
link set lo up
link add out address 2:0:0:0:0:1 mtu 65535 arp off type veth peer name in address 2:0:0:0:0:1 mtu 65535
link set in up
link set out up
link show in
link show out
route add 127.0.0.1 dev out src 127.0.0.1 table 7 quickack 1 initcwnd 1000 initrwnd 1000
rule add priority 1 iif lo ipproto tcp lookup 7
rule add priority 2 lookup local
rule del priority 0
END
TEST_NETWORK=$(readlink /proc/self/ns/net) TEST_PATH=wire TEST_SHUNT=both \
    exec "$1" run --wire "in:${TEST_ATTACH:-shared},out:${TEST_ATTACH:-shared}" --paths wire -- "${@:2}"
