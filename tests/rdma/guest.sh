#!/bin/bash
# guest.sh BUILD SUITE [SEED EPISODES]: one suite of the rdma path's tests, in a guest of the lab.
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
    head -c 32 /dev/urandom >/run/other.key
    with_key="$build/shunt run ${paths[*]} --rdma-key"
    TEST_CLIENT="$with_key /run/other.key --" run rdma/rdma_cases 'keys_that_differ_*'
    TEST_CLIENT="$with_key /run/no.key --" run rdma/rdma_cases keys_are_needed
    mount -t tracefs none /sys/kernel/tracing
    run rdma/rdma_cases --jobs 1 'alone_*'
    run rdma/rdma_cases 'last_*'
    ;;
guests)
    paths=()
    printf 'use %s\n' {'sdp server','sdp client'}' * *:7101' {'both server','both client'}' * *:7102' \
        >/etc/libsdp.conf
    run rdma/rdma_cases --jobs 1 --timeout 100 'sdp_*'
    paths=(--rdma)
    tc qdisc add dev eth0 clsact
    run rdma/rdma_cases --jobs 1 --timeout 100 'guests_*'
    ;;
doctor)
    "$build/shunt" doctor | tee /dev/stderr | grep -c "The rdma path works"
    SHUNT_RDMA_KEY=/run/no.key "$build/shunt" doctor | grep "NO  there is a key"
    ;;
programs)
    "$(dirname "$0")/programs.py" "$build"
    ;;
tcp)
    # The other groups need ports or a network of their own, count descriptors or wake-ups, or are
    # about the ways of `local`.
    run tcp/tcp_cases --jobs 3 --timeout 200 'stream_*' 'close_*' 'exit_*' 'epoll_*' 'poll_*' \
        'select_*' 'signal_*' 'threads_*' 'bad_*' 'empty_*' 'successful_*'
    ;;
kill)
    run kill/kill_cases --jobs 1 --timeout 300
    ;;
differential)
    # Each look for an interface that is not there would run modprobe.
    echo >/proc/sys/kernel/modprobe
    # The tester preloads the library into one of its two worlds.
    "$build/shunt" run --paths rdma -- env -u LD_PRELOAD "$build/tests/differential/differential" \
        --seed "${3:-1}" --episodes "${4:-60}" --calls 2000 "$build/libshunt.so"
    ;;
esac

# No keeper is left, and no queue pair but the kernel's own.
for _ in {1..100}; do
    left=$(pidof shunt-keeper || rdma resource show qp | grep -v GSI) || exit 0
    sleep 0.2
done
echo "left behind: $left"
exit 1
