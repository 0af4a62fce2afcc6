#!/bin/bash
# A real Slurm of two nodes, n1 and n2, each with 16 pretend cores and 4 pretend GPUs, in a network
# namespace of its own that holds only loopback.
#
#   cluster.sh DIR up [PID]   start it in DIR; it goes down by itself when process PID ends
#   cluster.sh DIR run CMD... run a command where it can reach the cluster
#   cluster.sh DIR down
#
# DIR is a short absolute path. `up` exits with 77 and says why where no cluster can start.
set -eu

self=$(realpath "$0")
dir=${1:?usage: cluster.sh DIR up [PID] | run CMD... | down}
verb=${2:-}
shift 2
export SLURM_CONF=$dir/slurm.conf
export PATH=$PATH:/usr/sbin:/sbin

unavailable() {
  echo "$1" >&2
  exit 77
}

check_host() {
  for tool in munged slurmctld slurmd sbatch ip unshare nsenter; do
    command -v "$tool" >/dev/null ||
      unavailable "$tool is missing (Debian: slurmctld slurmd slurm-client munge iproute2)"
  done
  [ "$(id -u)" = 0 ] || unavailable "slurmd needs root"
  # slurmd always loads a cgroup plugin. The v1 one does nothing with this configuration.
  [ "$(stat -fc %T /sys/fs/cgroup/systemd 2>/dev/null)" = cgroupfs ] ||
    unavailable "not a cgroup v1 host: slurmd would change /sys/fs/cgroup"
  unshare -n true 2>/dev/null || unavailable "cannot make a network namespace"
}

configure() {
  mkdir -p "$dir"/{state,n1,n2}
  chmod 755 "$dir"
  cd "$dir"
  (umask 077 && head -c 128 /dev/urandom >munge.key)
  # Only device files make Slurm set CUDA_VISIBLE_DEVICES.
  local index=0
  for device in null zero full urandom; do
    ln -sf "/dev/$device" "gpu$index"
    index=$((index + 1))
  done
  echo "NodeName=n[1-2] Name=gpu File=$dir/gpu[0-3]" >gres.conf
  cat >slurm.conf <<END
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$dir/munge.sock
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/%n
SlurmctldPidFile=$dir/slurmctld.pid
SlurmdPidFile=$dir/%n.pid
SlurmctldLogFile=$dir/slurmctld.log
SlurmdLogFile=$dir/%n.log
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MailProg=/bin/true
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
KillWait=5
GresTypes=gpu
NodeName=n1 NodeHostname=n1 NodeAddr=127.0.0.1 Port=17001 CPUs=16 RealMemory=128000 Gres=gpu:4
NodeName=n2 NodeHostname=n2 NodeAddr=127.0.0.1 Port=17002 CPUs=16 RealMemory=128000 Gres=gpu:4
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=test Nodes=ALL Default=YES GraceTime=6
PartitionName=urgent Nodes=ALL PriorityTier=2
END
}

start_daemons() {
  [ "$(ip -o link | wc -l)" = 1 ] || unavailable "the namespace holds more than loopback"
  ip link set lo up
  # getaddrinfo with AI_ADDRCONFIG fails while 127.0.0.1 is the only address.
  ip addr add 127.0.0.2/8 dev lo
  configure
  munged --socket="$dir/munge.sock" --key-file="$dir/munge.key" --pid-file="$dir/munged.pid" \
    --log-file="$dir/munged.log" --seed-file="$dir/munged.seed" --origin=127.0.0.1
  slurmctld -c
  slurmd -N n1
  slurmd -N n2
  local end=$((SECONDS + 60))
  until [ "$(timeout 5 sinfo -p test -hNo %t | grep -cx idle)" = 2 ]; do
    [ $SECONDS -lt $end ] || { tail -n 20 "$dir"/*.log >&2 && exit 1; }
    sleep 0.2
  done
}

stop_daemon() {
  local pid
  pid=$(cat "$dir/$1.pid" 2>/dev/null) || return 0
  if grep -qsE '^(slurm|munged)' "/proc/$pid/comm"; then
    kill "$pid"
    for _ in $(seq 100); do
      grep -qs '^State:.[^Z]' "/proc/$pid/status" || break
      sleep 0.1
    done
  fi
  rm -f "$dir/$1.pid"
}

# A step of a node that was set down goes on calling its srun for minutes. Only this cluster's
# steps are in its namespace.
stop_steps() {
  local munged process
  munged=/proc/$(cat "$dir/munged.pid" 2>/dev/null) || return 0
  grep -qsx munged "$munged/comm" || return 0
  for process in /proc/[0-9]*; do
    if [ "$process/ns/net" -ef "$munged/ns/net" ] && grep -qsx slurmstepd "$process/comm"; then
      kill -KILL "${process#/proc/}" || true
    fi
  done
}

case $verb in
up)
  check_host
  [ ! -e "$dir/munged.pid" ] || { echo "already up: run down first" >&2 && exit 1; }
  [ $# = 0 ] || setsid -f "$self" "$dir" outlive "$1" >/dev/null 2>&1
  exec unshare -n "$self" "$dir" inside
  ;;
inside) start_daemons ;;
outlive)
  tail --pid="$1" -f /dev/null
  exec "$self" "$dir" down
  ;;
run) exec nsenter -n -t "$(cat "$dir/munged.pid")" "$@" ;;
down)
  # slurmstepd outlives slurmd, so the jobs end first.
  if [ -s "$dir/slurmctld.pid" ]; then
    timeout 5 "$self" "$dir" run scancel --me || true
    for _ in $(seq 50); do
      [ -n "$(timeout 2 "$self" "$dir" run squeue -h)" ] || break
      sleep 0.2
    done
  fi
  for daemon in n1 n2 slurmctld; do stop_daemon "$daemon"; done
  stop_steps
  stop_daemon munged
  ;;
*) echo "usage: cluster.sh DIR up [PID] | run CMD... | down" >&2 && exit 2 ;;
esac
