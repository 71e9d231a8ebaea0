#!/bin/bash
# install-packages.sh LIST...: installs the Debian packages of these lists that are missing.
set -euo pipefail

mapfile -t wanted < <(sed 's/#.*//' "$@" | tr -s ' \t\r' '\n' | grep . | sort -u)
if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian; the equivalents of these packages are needed: ${wanted[*]}" >&2
    exit 0
fi

mapfile -t missing < <(printf '%s\n' "${wanted[@]}" | grep -vxFf <(
    dpkg-query -W -f '${db:Status-Status} ${Package}\n' | sed -n 's/^installed //p'))
((${#missing[@]})) || exit 0

echo "Installing ${missing[*]}"
if ((EUID)); then
    sudo "$0" "$@" && exit
    echo "Ask an administrator to run: apt-get install ${missing[*]}" >&2
    exit 1
fi

# The tests start their own servers. A policy that the administrator has set stays in force.
policy=/usr/sbin/policy-rc.d
if [[ ! -e $policy ]]; then
    trap 'rm -f $policy' EXIT
    printf '#!/bin/sh\nexit 101\n' >$policy
    chmod +x $policy
fi

export DEBIAN_FRONTEND=noninteractive
apt=(apt-get -qq -o DPkg::Lock::Timeout=600 -o Acquire::Retries=3)
"${apt[@]}" update || echo "Some package lists are stale; trying with them" >&2
"${apt[@]}" install --no-install-recommends "${missing[@]}" </dev/null >/dev/null
