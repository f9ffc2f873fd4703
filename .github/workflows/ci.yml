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
      - uses: actions/checkout@v4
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
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install nox && nox -s "variant($ROW)"
        env:
          ROW: ${{ matrix.row }}

  check:
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        session: [lint, tests, sdist, torch_versions, installers, newest_nvshmem]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install nox && nox -s "$SESSION"
        env:
          SESSION: ${{ matrix.session }}
