#!/bin/sh
# usage: relays.sh PROGRAM READERS RELAYS. It runs in a mount and network namespace of its own, and
# makes a host for the trainer and for each reader, with 200 Mb/s each way to one switch.
set -eu
PATH=$PATH:/usr/sbin
program=$1 readers=$2 relays=$3
mount -t tmpfs none /run
ip link add switch type bridge
ip link set switch up

limit() {
    device=$1
    shift
    tc "$@" qdisc add dev "$device" root handle 1: htb default 1
    tc "$@" class add dev "$device" parent 1: classid 1:1 htb rate 200mbit quantum 60000
}

for host in $(seq $((readers + 1))); do
    ip netns add "$host"
    ip link add "port$host" type veth peer name cable netns "$host"
    ip link set "port$host" master switch txqueuelen 1000 up
    ip -n "$host" address add "192.0.2.$host/24" dev cable
    ip -n "$host" link set lo up
    ip -n "$host" link set cable txqueuelen 1000 up
    limit "port$host"
    limit cable -n "$host"
done

ip netns exec 1 "$program" trainer "$readers" &
processes=$!
for host in $(seq 2 $((readers + 1))); do
    TENSORVERBS_BIND=192.0.2.$host ip netns exec "$host" "$program" reader "$relays" &
    processes="$processes $!"
done
for process in $processes; do
    wait "$process"
done
