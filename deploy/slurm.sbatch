#!/bin/bash
# sbatch deploy/slurm.sbatch CONFIG --out RUN [more options of evoctl run]
#
# Submit it with the environment activated. That environment and your home folder must be on a file system
# that the nodes share, and RUN too unless it is in a bucket. A job that is requeued or submitted again goes
# on where the last one stopped.
#
#SBATCH --job-name=evo
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --gpus-per-node=4
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=off RAY_AUTH_MODE=token
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN
# With this file, Ray does not ask cloud metadata addresses which provider it runs on.
[ -e ~/ray_bootstrap_config.yaml ] || echo '{}' >~/ray_bootstrap_config.yaml

# Ray's usual folder may be another user's. The name is short, as Ray puts sockets deep within it.
export RAY_TMPDIR=${RAY_TMPDIR:-/tmp}/evo${SLURM_JOB_ID:-$$}
# From Slurm 22.05 to 23.11, srun does not take this from the job.
export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=${RAY_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
address=${nodes[0]}:$port
gpus=${SLURM_GPUS_ON_NODE:-0}
trap 'jobs -p | xargs -r kill; wait' EXIT

start_node() {
    srun --nodes=1 --ntasks=1 --nodelist="$1" \
        ray start --block --num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="$gpus" "${@:2}" &
}

await_nodes() {
    python - "$address" "$1" <<'PYTHON'
import sys, time
import ray

ray.init(sys.argv[1], logging_level="ERROR")  # It keeps trying while the head starts.
deadline = time.monotonic() + 300
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]):
    if time.monotonic() > deadline:
        sys.exit("Not all nodes have joined Ray in 5 minutes.")
    time.sleep(1)
PYTHON
}

start_node "${nodes[0]}" --head --port="$port" --include-dashboard=false
await_nodes 1
for node in "${nodes[@]:1}"; do
    start_node "$node" --address="$address"
done
await_nodes "${#nodes[@]}"

evoctl run "$@" --or-resume --address "$address"
