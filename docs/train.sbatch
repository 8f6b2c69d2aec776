#!/bin/bash
#SBATCH --job-name=sslnb
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
#
# sbatch train.sbatch runs/photos -p data photos/ -p gpus 8
# The first argument is the run folder, on storage that every machine sees. The rest goes to papermill.
export OUT=$1
shift
mkdir -p "$OUT"

# Five minutes before the time limit: save a checkpoint, stop, and queue up again. The next start resumes.
requeue() {
  python -c 'import os, sslnb; sslnb.Run(os.environ["OUT"]).stop()'
  scontrol requeue "$SLURM_JOB_ID"
}
trap requeue USR1

# One papermill on each machine, which starts that machine's ranks. Slurm 22.05 to 23.02 does not pass --cpus-per-task on
# to srun. --kill-on-bad-exit ends every machine's task when one fails, so that the others do not sit idle. When the job is
# preempted, Slurm sends SIGTERM and kills whatever outlives a task, so each task lingers while the ranks save.
# join=False keeps even a machine's only rank out of the notebook's kernel, which ends as soon as papermill does.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=1 bash -c '
  trap "sleep 25" TERM
  papermill train.ipynb "$OUT/machine-$SLURM_PROCID.ipynb" -p out "$OUT" -p nodes "$SLURM_JOB_NUM_NODES" -p join False "$@"
  exit $?' task "$@" &
wait $!
