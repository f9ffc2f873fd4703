name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  table:
    runs-on: ubuntu-24.04
    outputs:
      rows: ${{ steps.read.outputs.rows }}
    steps:
      - uses: actions/checkout@v6
      - id: read
        run: echo "rows=$(python3 -m wheels.variants)" >> "$GITHUB_OUTPUT"

  variant:
    needs: table
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        row: ${{ fromJSON(needs.table.outputs.rows) }}
    steps:
      - uses: actions/checkout@v6
      - uses: ./.github/actions/prepare
      - run: nox -s "variant($ROW)"
        env:
          ROW: ${{ matrix.row }}
          PIP_CONSTRAINT: ${{ github.workspace }}/.ci/constraints.txt

  check:
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        session:
          - lint
          - tests
          - sdist
          - installers(pip)
          - installers(uv)
          - torch_versions(oldest)
          - torch_versions(newest)
          - nvshmem_releases(cu12)
          - nvshmem_releases(cu13)
          - newest_nvshmem
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0 # uv cannot install from a shallow repository.
      # A pull request or a tag is checked out with no branch, and an installer that clones this folder needs one.
      - run: git switch --force-create checked-out
      - uses: ./.github/actions/prepare
      - run: nox -s "$SESSION"
        env:
          SESSION: ${{ matrix.session }}
          # The other sessions are about what an installer picks when it is free to choose.
          PIP_CONSTRAINT: ${{ contains(fromJSON('["lint", "tests", "sdist"]'), matrix.session) && format('{0}/.ci/constraints.txt', github.workspace) || '' }}
