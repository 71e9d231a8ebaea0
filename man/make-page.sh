#!/bin/bash
# make-page.sh SHUNT TEMPLATE PAGE: fills in the template's commands from the program's own help.
set -euo pipefail
shunt=$1

commands() {
    for command in $("$shunt" --help | awk '/^  [a-z]/ { print $1 }'); do
        "$shunt" "$command" --help | sed 's/\\/\\e/g; s/-/\\-/g' | awk '
            NR == 1 { sub(/^Usage: /, ""); print ".SS " $0; next }
            NR == 2 { print; next }
            /^  (\\-|    \\-)/ {
                sub(/^ +/, "")
                flag = $0
                sub(/  .*/, "", flag)
                if (flag ~ /\\-help$/) next
                print ".TP\n.B " flag
                $0 = substr($0, length(flag) + 1)
            }
            NF { sub(/^ +/, ""); print "\\&" $0 }'
    done
}

commands | sed -e '/^@COMMANDS@$/{r /dev/stdin' -e 'd}' "$2" >"$3"
