#!/bin/bash
# demo.sh BUILD: sockperf's TCP ping-pong with and without Shunt, in a network namespace of its own.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
shunt=$1/shunt

# As process 1 of a namespace, the script takes its servers with it however it ends.
if (($$ != 1)); then
    user=()
    ((EUID == 0)) || user=(--map-root-user)
    exec unshare "${user[@]}" --net --pid --mount-proc --kill-child "$0" "$@"
fi
ip link set lo up

cores=$(sed -n 's/^Cpus_allowed_list:\s*//p' /proc/self/status)
port=11111

# pingpong TITLE OPTIONS [PREFIX...] sets `median`.
pingpong() {
    local title=$1 options
    port=$((port + 1))
    read -ra options <<<"--tcp -i 127.0.0.1 -p $port $2"
    shift 2
    printf '\n%s\n' "$title"
    echo "  \$" "$@" sockperf sr "${options[@]}" "&"
    echo "  \$" "$@" sockperf pp "${options[@]}" -m 64 --mps=12000000

    taskset -c "${cores%%[-,]*}" "$@" sockperf sr "${options[@]}" >/dev/null &
    until [[ $(ss -Hltn "sport = $port") ]]; do
        kill -0 $!
        sleep 0.05
    done
    output=$(taskset -c "${cores##*[-,]}" "$@" sockperf pp "${options[@]}" -m 64 --mps=12000000)
    grep -E 'percentile (50.000|99.000|99.900)' <<<"$output" | tac | sed 's/^/  /'
    median=$(sed -n 's/.*percentile 50.000 = *//p' <<<"$output")
    (($# == 0)) || "$shunt" stat $! | sed 's/^/  /'
    kill $!
    wait
}

pingpong "The kernel (one-way latency in microseconds):" ""
blocking=$median
pingpong "The kernel, with both ends spinning:" --nonblocked
spinning=$median
pingpong "Shunt:" "" "$shunt" run --

awk -v blocking="$blocking" -v spinning="$spinning" -v shunt="$median" 'BEGIN {
    printf "\nShunt is %.0f times as fast as the kernel, and %.0f times as fast as the kernel spinning.\n",
        blocking / shunt, spinning / shunt }'
