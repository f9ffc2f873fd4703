name: Prepare a hosted runner
description: Installs Python, nox and micromamba, and keeps what pip installs within the runner's 14 GB of disk.

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: "3.12"
    - uses: mamba-org/setup-micromamba@v3 # nox fetches CUDA 12.9 with it.
      with:
        init-shell: none
    # A CUDA build of torch takes over 5 GB, and 3 more in pip's cache. pip prefers the +cpu build of the same version.
    - shell: bash
      run: |
        echo "PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu" >> "$GITHUB_ENV"
        echo "PIP_NO_CACHE_DIR=1" >> "$GITHUB_ENV"
        pip install nox
