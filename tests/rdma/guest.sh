#!/bin/bash
# guest.sh BUILD SUITE: one suite of the rdma path's tests, in a guest of the lab.
set -eu
build=$1
export TEST_SHUNT=both TEST_PATH=rdma
run() {
    "$build/shunt" run --paths rdma -- "$build/tests/$1" "${@:2}"
}

# Each program would load and audit every provider, which under emulation takes seconds.
[[ $2 == programs ]] || find /etc/libibverbs.d -type f ! -name rxe.driver -delete

case $2 in
short)
    run rdma/rdma_cases --jobs 4 'traffic_*' 'retreat_*' 'refusal_*'
    run rdma/rdma_cases --jobs 1 'alone_*'
    run rdma/rdma_cases 'last_*'
    ;;
guests)
    tc qdisc add dev eth0 clsact
    run rdma/rdma_cases --jobs 1 --timeout 100 'guests_*'
    ;;
programs)
    "$(dirname "$0")/programs.py" "$build"
    ;;
tcp)
    # Left out: what needs ports or a network of its own, or counts descriptors.
    run tcp/tcp_cases --jobs 3 --timeout 200 'stream_*' 'close_*' 'exit_*' 'epoll_*' 'poll_*' \
        'select_*' 'signal_*' 'threads_*' 'bad_*' 'empty_*' 'successful_*' 'idle_*'
    ;;
esac
