#!/bin/bash
# usage, on both guests at once: mpirun.sh TURN MPIRUN PROGRAM ARGUMENT...
# Runs one rank on each guest, over UCX on the first RDMA device alone. The guests have no ssh, so
# mpirun calls this script in its place, and the command crosses in the job's folder.
set -eu
if [[ -v REMOTE_COMMAND_FILE ]]; then
  shift
  echo "$*" >"$REMOTE_COMMAND_FILE.part"
  exec mv "$REMOTE_COMMAND_FILE.part" "$REMOTE_COMMAND_FILE"
fi

export REMOTE_COMMAND_FILE=/run/job/mpirun.$1
mpirun=$2
shift 2
# Open MPI tells hosts apart by name.
echo "guest$HOST" >/proc/sys/kernel/hostname
if ((HOST == 2)); then
  until [[ -e $REMOTE_COMMAND_FILE ]]; do sleep 0.1; done
  bash "$REMOTE_COMMAND_FILE"
  until [[ -e $REMOTE_COMMAND_FILE.over ]]; do sleep 0.1; done
  exit
fi
trap 'touch "$REMOTE_COMMAND_FILE.over"' EXIT
"$mpirun" --allow-run-as-root --host 203.0.113.1,203.0.113.2 \
  --prtemca plm_ssh_agent "$0" --prtemca prte_if_include eth2 \
  --mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any --mca btl self \
  -x UCX_TLS=rc_verbs,ud_verbs,self -x UCX_NET_DEVICES=rxe0:1 "$@"
