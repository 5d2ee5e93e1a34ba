#!/bin/bash
# usage, as root: slurm.sh COMMAND...
# Runs COMMAND on the login host of a private Slurm cluster with two nodes, node1 and node2. The
# hosts are namespaces inside one PID namespace, so every daemon ends with COMMAND.
set -eu
if [ $$ != 1 ]; then
    exec unshare --net --uts --mount --ipc --pid --kill-child --mount-proc bash "$0" "$@"
fi
PATH=$PATH:/usr/sbin:/sbin
state=/run/slurm
mount -t tmpfs -o mode=755 none /run
mkdir -p $state/{controller,node1,node2,home} /run/munge

hostname login
ip link set lo up
ip link add name switch up type bridge
ip address add 192.0.2.254/24 dev switch
printf '127.0.0.1 localhost\n192.0.2.254 login\n' >$state/hosts
for number in 1 2; do
    node=node$number
    ip netns add $node
    ip link add name to-$node up master switch type veth peer name eth0 netns $node
    ip -n $node address add 192.0.2.$number/24 dev eth0
    ip -n $node link set eth0 up
    ip -n $node link set lo up
    echo "192.0.2.$number $node" >>$state/hosts
done
mount --bind $state/hosts /etc/hosts

export SLURM_CONF=$state/slurm.conf
cat >$SLURM_CONF <<END
ClusterName=tests
SlurmctldHost=login
SlurmUser=root
StateSaveLocation=$state/controller
SlurmctldPidFile=$state/controller.pid
SlurmdSpoolDir=$state/%n
SlurmdPidFile=$state/%n.pid
MailProg=/bin/true
MpiDefault=none
# No control groups, and more CPUs than the machine may have.
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
# Jobs start at once. Only backfilling starts a heterogeneous one.
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
NodeName=node[1-2] CPUs=8
PartitionName=all Nodes=ALL Default=YES
END

install -m 600 <(head -c 128 /dev/urandom) $state/munge.key
munged --force --key-file $state/munge.key --log-file $state/munge.log --seed-file $state/munge.seed
slurmctld -D &>$state/controller.log &
for node in node1 node2; do
    nsenter --net=/run/netns/$node unshare --uts sh -c "hostname $node; exec slurmd -D" &>$state/$node.log &
done
until [ "$(sinfo --noheader --states=idle --format='%D %t' 2>/dev/null)" = '2 idle' ]; do
    if ((SECONDS > 60)); then
        echo 'the Slurm cluster did not come up' >&2
        tail $state/*.log >&2
        exit 1
    fi
    sleep 0.2
done
# The nodes share this home, as on a real cluster.
HOME=$state/home "$@"
