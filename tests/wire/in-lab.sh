#!/bin/bash
# in-lab.sh SHUNT CASES: in a guest of the lab, runs the cases for VLANs and bonds.
set -euo pipefail
modprobe -a veth bridge 8021q bonding
host=$(dirname "$0")/host.sh
export TEST_PATH=wire TEST_SHUNT=both TEST_ADDRESS=10.7.0.2
export TEST_CLIENT="$host 1 $1 run --wire eth0 --" TEST_SERVER="$host 2 $1 run --wire eth0 --"

HOST_LINK=vlan "$2" --jobs 1 --timeout 120 'vlans_*' 'sizes/ipv6' 'group_sizes/ipv4'
HOST_LINK=bond "$2" --jobs 1 --timeout 120 'bond_*' 'group_sizes/ipv4'
