#!/usr/bin/env bash
# Runs a command under an MPS daemon of its own. Ranks that share a GPU then overlap, and do not take turns.
set -eu
CUDA_MPS_PIPE_DIRECTORY=$(mktemp -d)
export CUDA_MPS_PIPE_DIRECTORY CUDA_MPS_LOG_DIRECTORY=$CUDA_MPS_PIPE_DIRECTORY

stop() {
  nvidia-cuda-mps-control <<<"quit -t 20"
  rm -r "$CUDA_MPS_PIPE_DIRECTORY"
}
nvidia-cuda-mps-control -d
trap stop EXIT
"$@"
