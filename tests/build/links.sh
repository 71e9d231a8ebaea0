#!/bin/bash
# links.sh LIBRARY: the library enters other people's processes, so it may bring no other along.
set -euo pipefail

needed=$(readelf --dynamic "$1" | sed -n 's/.*(NEEDED).*\[\(.*\)\]/\1/p' | grep -v '^ld-linux')
echo "needs: $needed"
[[ $needed == libc.so.6 ]]
