#!/bin/bash
# Runs in each guest: makes the RDMA devices, runs the command, and leaves its status for xtask.
# The kernel's command line sets HOST and HOSTS.
set -eu
export PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin TMPDIR=/run HOME=/run
job=/run/job

wait_for_every_host() {
  until [[ -e $job/$1.1 && -e $job/$1.$HOSTS ]]; do sleep 0.1; done
}

ulimit -l unlimited
ip link set lo up
# A packet that is retransmitted just as a test removes a narrow route would narrow the path for 10 minutes.
echo 1 >/proc/sys/net/ipv4/route/mtu_expires
rail=0
for network in 192.0.2 198.51.100; do
  [[ -e /sys/class/net/eth$rail ]] || ip link add "eth$rail" type dummy
  ip link set "eth$rail" mtu 9000 up
  ip address add "$network.$HOST/24" dev "eth$rail"
  rdma link add "rxe$rail" type rxe netdev "eth$rail"
  rail=$((rail + 1))
done
if ((HOSTS == 2)); then
  ip link set eth2 mtu 9000 up
  ip address add "203.0.113.$HOST/24" dev eth2
fi
touch "$job/ready.$HOST"
wait_for_every_host ready

mapfile -d '' environment <"$job/environment"
mapfile -d '' command <"$job/command"
status=0
env --chdir="$(<"$job/folder")" "${environment[@]}" TENSORVERBS_TEST_HOST="192.0.2.$HOST" \
  "${command[@]}" </dev/null || status=$?
# Setting the terminal waits until the serial line has sent everything.
stty sane
echo "$status" >"$job/status.$HOST"

# This kernel may still owe the other host acknowledgements.
((status != 0)) || wait_for_every_host status
