#!/bin/bash
# Pretrains on a SLURM cluster, and requeues itself until the run has finished.
#
#     sbatch --nodes=4 --gpus-per-node=8 launch/slurm.sh launch/multi_node.yaml RUN RECIPE [key=value ...]
#
# Five minutes before the time limit, SLURM signals this script, which has the run save and stop.
#SBATCH --job-name=mte
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

if (($# < 3)); then
    echo "usage: sbatch slurm.sh LAUNCH_CONFIG RUN RECIPE [key=value ...]" >&2
    exit 2
fi
config=$1 run=$2
shift 2
# An exclusive job is granted all of a node's GPUs, but its step gets only those asked for.
per_machine=${SLURM_GPUS_PER_NODE:-${SLURM_GPUS_ON_NODE:?ask for GPUs with --gpus-per-node}}
per_machine=${per_machine##*:} # a type may come first, as in h100:8
mapfile -t machines < <(scontrol show hostnames "$SLURM_JOB_NODELIST")

# The main process runs on this machine, and tells the others. Signalling the launcher instead
# would leave the run only 30 seconds to save.
rm -f "$run/pid" # one left by a killed job would name a stranger
out_of_time=false
trap 'out_of_time=true; kill -USR1 "$(cat "$run/pid")" || kill "$job"' USR1

# shellcheck disable=SC2016  # each machine expands its own SLURM_NODEID
srun --kill-on-bad-exit --cpu-bind=none \
    bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' mte \
    --config_file "$config" \
    --num_machines "${#machines[@]}" \
    --num_processes "$((${#machines[@]} * per_machine))" \
    --main_process_ip "${machines[0]}" \
    --main_process_port "${MASTER_PORT:-29500}" \
    -m mte pretrain "$1" train.device=cuda "${@:2}" --out "$run" &
job=$!

status=0
wait "$job" || status=$?
if $out_of_time; then
    status=0
    wait "$job" || status=$? # the signal cut the first wait short
    if [[ ! -e $run/summary.json ]]; then
        scontrol requeue "$SLURM_JOB_ID"
    fi
fi
exit "$status"
