name: GPU

# Not on pull requests: a self-hosted runner must not run code from forks.
on:
  push:
    branches: [main]
  workflow_dispatch:
  workflow_call:
    outputs:
      passed:
        description: '"true" if the tests ran and passed, and empty if the repository has no runner for them'
        value: ${{ jobs.gpu.outputs.passed }}

permissions:
  contents: read

jobs:
  gpu:
    # A job waits a day for a runner that does not exist, and then fails. So a repository that has one must say so.
    if: vars.HAS_GPU_RUNNER == 'true'
    runs-on: [self-hosted, linux, x64, gpu]
    timeout-minutes: 240
    outputs:
      passed: ${{ steps.tests.outputs.passed }}
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: mamba-org/setup-micromamba@v3 # nox fetches CUDA 12.9 with it.
        with:
          init-shell: none
      - run: pip install nox
      - id: tests
        run: |
          nox -s gpu
          echo "passed=true" >> "$GITHUB_OUTPUT"
