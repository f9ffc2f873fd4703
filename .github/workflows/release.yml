name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  ci:
    uses: ./.github/workflows/ci.yml

  gpu:
    uses: ./.github/workflows/gpu.yml

  wheels:
    runs-on: ubuntu-24.04
    strategy:
      matrix:
        project: [".", wheels/nvshmem]
    steps:
      - uses: actions/checkout@v4
      - run: pipx run 'cibuildwheel>=3.1,<4' "$PROJECT" --output-dir dist
        env:
          PROJECT: ${{ matrix.project }}
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ strategy.job-index }}
          path: dist/*.whl

  publish:
    needs: [ci, gpu, wheels]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: pipx run build --sdist
      - name: Check that the tag is the version
        run: test -f "dist/deep_ep-${GITHUB_REF_NAME#v}.tar.gz"
      - run: sha256sum -- *.whl *.tar.gz > SHA256SUMS
        working-directory: dist
      - run: gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
