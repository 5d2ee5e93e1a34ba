#!/bin/busybox sh
# shellcheck shell=dash
# The guest's first process. It mounts the host's files and hands over to the job.
set -e
/bin/busybox --install -s /bin
mount -t proc proc /proc
mount -t sysfs sys /sys
mount -t devtmpfs dev /dev
while read -r module; do insmod "/modules/$module"; done </modules/order

virtio=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o "$virtio,ro,cache=loose" host /host
mount -t proc proc /host/proc
mount -t sysfs sys /host/sys
mount -t devtmpfs dev /host/dev
ln -s /proc/self/fd /host/dev/fd
mkdir -p /host/dev/shm /host/dev/pts
mount -t tmpfs shm /host/dev/shm
mount -t devpts pts /host/dev/pts
mount -t tmpfs run /host/run
mkdir /host/run/job
# Not cached, because the guests signal each other through it.
mount -t 9p -o "$virtio" job /host/run/job

chroot /host /bin/bash /run/job/job.sh || echo "the job could not be set up"
# Keeps the kernel from announcing the shutdown.
echo 0 >/proc/sys/kernel/printk
poweroff -f
