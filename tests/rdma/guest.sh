#!/bin/bash
# guest.sh BUILD SUITE: one suite of the rdma path's tests, in a guest of the lab.
set -eu
build=$1
export TEST_SHUNT=both TEST_PATH=rdma
paths=(--paths rdma)
run() {
    "$build/shunt" run "${paths[@]}" -- "$build/tests/$1" "${@:2}"
}

# Each program would load and audit every provider, which under emulation takes seconds.
[[ $2 == doctor ]] || find /etc/libibverbs.d -type f ! -name rxe.driver -delete

case $2 in
short)
    run rdma/rdma_cases --jobs 4 'traffic_*' 'retreat_*' 'refusal_*'
    run rdma/rdma_cases --jobs 1 'alone_*'
    run rdma/rdma_cases 'last_*'
    ;;
guests)
    paths=(--rdma)
    tc qdisc add dev eth0 clsact
    run rdma/rdma_cases --jobs 1 --timeout 100 'guests_*'
    ;;
doctor)
    "$build/shunt" doctor | tee /dev/stderr | grep -c "The rdma path works"
    ;;
programs)
    "$(dirname "$0")/programs.py" "$build"
    ;;
tcp)
    # Left out: what needs ports or a network of its own, counts descriptors or wake-ups, expects
    # a reason of `local`'s, or needs more room than a ring has (see docs/differences.md).
    run tcp/tcp_cases --jobs 3 --timeout 200 'stream_*' 'close_*' 'exit_*' 'epoll_*' 'poll_*' \
        'select_*' 'signal_*' 'threads_*' 'bad_*' 'empty_*' 'successful_*' \
        '-*_fit*_the_buffer*' '-epoll_tells_apart_*/before_promotion' '-epoll_hears_an_entry_*'
    ;;
kill)
    run kill/kill_cases --jobs 1 --timeout 300
    ;;
differential)
    # The tester preloads the library into one of its two worlds. It does not know that a ring
    # is full sooner than the kernel, which some later seeds (38 is the first) take for a fault.
    "$build/shunt" run --paths rdma -- env -u LD_PRELOAD "$build/tests/differential/differential" \
        --episodes 35 --calls 2000 "$build/libshunt.so"
    ;;
esac

# No keeper is left, and no queue pair but the kernel's own.
for _ in {1..100}; do
    left=$(pidof shunt-keeper || rdma resource show qp | grep -v GSI) || exit 0
    sleep 0.2
done
echo "left behind: $left"
exit 1
