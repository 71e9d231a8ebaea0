#!/bin/bash
# as-root.sh COMMAND...: runs a test of the wire, or skips it.
if ((EUID != 0)); then
    echo "skipped: loading BPF programs needs root"
    exit 77
fi
exec "$@"
