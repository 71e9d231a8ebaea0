#!/bin/bash
# start.sh BUILD: what `shunt run --wire` says and does, for root and for an ordinary user.
set -euo pipefail
if [[ ${ISOLATED:-} != yes ]]; then
    ISOLATED=yes exec unshare --net --mount --pid --mount-proc --kill-child "$0" "$@"
fi
PATH=$PATH:/usr/sbin:/sbin
here=$(mktemp -d)
mount -t tmpfs -o mode=755 none "$here"
trap 'cd /; umount -l "$here"; rmdir "$here"' EXIT
cp "$1"/{shunt,shunt-keeper,shunt-workload,libshunt.so} "$here"
cd "$here"
nobody=(setpriv --reuid 65534 --regid 65534 --clear-groups)

# refused WORDS COMMAND...
refused() {
    local output
    output=$("${@:2}" -- echo ran 2>&1) && { echo "${*:2} was not refused"; exit 1; }
    [[ $output == *"$1"* ]] || { echo "${*:2} said: $output"; exit 1; }
}

unshare --net sleep 600 &
far=$!
until [[ $(readlink /proc/$far/ns/net) != "$(readlink /proc/self/ns/net)" ]]; do sleep 0.01; done
ip link add eth0 up type veth peer name eth0 netns $far
ip address add 10.7.0.1/24 dev eth0
nsenter -t $far -n sh -c 'ip address add 10.7.0.2/24 dev eth0; ip link set eth0 up'

refused 'there is no interface eth9' ./shunt run --wire eth9
refused 'does not lead to other hosts' ./shunt run --wire lo
refused 'as in eth1,eth2:dedicated' ./shunt run --wire eth0:fast
refused 'as in eth1,eth2:dedicated' ./shunt run --wire eth0,eth0
refused 'name them with --wire' ./shunt run --paths wire
refused 'needs CAP_BPF CAP_NET_ADMIN CAP_NET_RAW' "${nobody[@]}" ./shunt run --wire eth0
[[ $(./shunt doctor || true) == *'The wire path works'* ]]
[[ $("${nobody[@]}" ./shunt doctor 2>&1 || true) == *'sudo setcap'*'The wire path is not available'* ]]

# The keeper is no child of the program's, and holds none of its pipes.
[[ $(./shunt run --wire ' eth0 : Shared' -- sh -c 'cat /proc/$$/task/$$/children; echo') =~ ^[0-9]+\ $ ]]

# ping_pong PORT COMMAND...: most of a client's answers come by the wire.
ping_pong() {
    local axes=(protocol=udp wait=spin pin=none warm=300 time=100 address=10.7.0.2 "port=$1")
    for _ in {1..10}; do
        nsenter -t $far -n ./shunt-workload "${axes[@]}" wait=block role=server >/dev/null &
        "${@:2}" -- ./shunt-workload "${axes[@]}" role=client >result
        wait $!
        grep -Eq '"fast_share": (1|0\.[5-9])' result && return
    done
    cat result
    return 1
}

chgrp 65534 shunt-keeper
chmod 750 shunt-keeper
setcap cap_bpf,cap_net_admin,cap_net_raw,cap_ipc_lock=ep shunt-keeper
refused 'join the group' setpriv --reuid 1 --regid 1 --clear-groups ./shunt run --wire eth0
ping_pong 7000 "${nobody[@]}" ./shunt run --promote-after 1 --wire eth0
ping_pong 7100 "${nobody[@]}" ./shunt run --promote-after 1 --wire eth0:dedicated

# Somebody else's XDP program stays, and the interface is shared.
clang-22 -target bpf -O2 -x c -c -o other.o - <<<'__attribute__((section("xdp"))) int other(void) { return 2; }'
for _ in {1..500}; do ip link set eth0 xdpdrv obj other.o sec xdp 2>/dev/null && break; sleep 0.02; done
ping_pong 7200 ./shunt run --promote-after 1 --wire eth0:dedicated 2>warning
grep -q 'eth0 has an XDP program' warning
ip link show eth0 | grep -q 'name other'

./shunt bench --json --wire veth protocol=udp warm=50 time=20 >result
[[ $(grep -c '"latency":' result) == 3 ]]
