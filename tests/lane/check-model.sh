#!/bin/bash
# check-model.sh [DEFINITION]: explores every interleaving of lane.pml. It must find no fault, or if
# the definition is a BROKEN_ name, a failed assertion.
set -euo pipefail
model=$(realpath "$(dirname "$0")/lane.pml")
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT
cd "$work"

spin ${1:+"-D$1"} -a "$model"
# Partial-order reduction is unsound beside `provided`. The model judges its own end states (-E).
cc -w -DSAFETY -DNOREDUCE -o pan pan.c
./pan -E -n -w22 | tee report | grep -E 'violated|errors|states, stored'
if [[ ${1-} == BROKEN_* ]]; then
    grep -q 'assertion violated' report
else
    grep -q 'errors: 0' report && ! grep -qE 'not completed|too small' report
fi
