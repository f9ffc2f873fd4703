#!/usr/bin/env bash
# Runs every kernel of the installed package under one of compute-sanitizer's tools. Further arguments go to pytest.
set -eu
export PYTORCH_NO_CUDA_MEMORY_CACHING=1  # So that each tensor has its own bounds.
export DEEP_EP_TIMEOUT=100
# NVSHMEM finds out what a GPU can do by making calls that fail.
exec compute-sanitizer --tool "$1" --target-processes all --kernel-name kns=deep_ep --report-api-errors no \
  --error-exitcode 1 python -m pytest --gpu "$(dirname "$0")/gpu/test_tour.py::test_every_kernel" "${@:2}"
