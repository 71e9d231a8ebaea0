#!/bin/bash
# lint.sh BUILD: runs every linter over the tree, and fails if any of them has something to say.
set -uo pipefail
cd "$(dirname "$0")/.." || exit
build=$1
failed=()

files() {
    git ls-files --cached --others --exclude-standard -- "$@"
}

# Scripts are known by their suffix or by their first line.
scripts() {
    { files "*.$1"; files | xargs awk "FNR == 1 && /^#!.*$2/ { print FILENAME } { nextfile }"; } |
        sort -u
}

# check NAME COMMAND...: runs the command on the files named on standard input.
check() {
    echo "-- $1"
    xargs -r "${@:2}" || failed+=("$1")
}

# Sources that CMake does not compile, such as BPF programs, have no flags to be analysed with.
compiled() {
    files '*.c' | grep -xFf <(sed -n "s|^ *\"file\": \"$PWD/\(.*\)\",\?$|\1|p" \
        "$build/compile_commands.json")
}

# clang-tidy does not know gcc's flags for link-time optimisation.
tidy=(clang-tidy-22 --quiet -p "$build" --extra-arg=-Wno-ignored-optimization-argument
    --extra-arg=-Wno-unknown-warning-option --extra-arg=-fno-caret-diagnostics)

check clang-format clang-format-22 --dry-run --Werror < <(files '*.c' '*.h')
check layers scripts/check-layers.py < <(files 'src/*.c' 'src/*.h')
check shellcheck shellcheck --external-sources < <(scripts sh '[\/ ](ba)?sh')
check flake8 flake8 < <(scripts py python)
check mypy mypy < <(scripts py python | grep -v '^tests/')
check clang-tidy -n 1 -P "$(nproc)" "${tidy[@]}" < <(compiled)

if ((${#failed[@]})); then
    echo "Failed: ${failed[*]}" >&2
    exit 1
fi
