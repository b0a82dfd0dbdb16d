#!/bin/bash
#SBATCH --gpus 8
set -euo pipefail

MODEL=${MODEL:-org/model}
TP=8
export VLLM_ROCM_USE_AITER=0
export NCCL_MIN_NCHANNELS=112  # more channels help all-reduce

mkdir -p logs
srun --ntasks 1 vllm serve "$MODEL" \
    --tensor-parallel-size $TP \
    --max-num-seqs 64 \
    --enforce-eager \
    2>&1 | tee logs/server.log &
wait
