#!/bin/bash
# layers.sh CHECKER: the layer rule passes what looks down and refuses what looks up or sideways.
set -euo pipefail
checker=$1
tree=$(mktemp -d)
trap 'rm -rf "$tree"' EXIT
cd "$tree"

while read -r expected user used; do
    mkdir -p "src/$user" "src/$used"
    touch "src/$used/used.h"
    echo "#include \"$used/used.h\"" >"src/$user/user.c"
    "$checker" "src/$user/user.c" && result=passes || result=fails
    [[ $result == "$expected" ]] || { echo "$user using $used $result"; exit 1; }
done <<END
passes wait base
passes path/wire proto/tcp
passes cli control
fails base proto
fails path/wire path/local
fails sock path/local
fails cli sock
END
