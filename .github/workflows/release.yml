name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  RELEASE_REPOSITORY: ${{ github.repository }} # wheels/page.py makes the release's addresses from it.

jobs:
  ci:
    uses: ./.github/workflows/ci.yml

  gpu:
    uses: ./.github/workflows/gpu.yml

  table:
    runs-on: ubuntu-24.04
    outputs:
      rows: ${{ steps.read.outputs.rows }}
    steps:
      - uses: actions/checkout@v6
      - name: Check that the tag is the version
        run: test "$GITHUB_REF_NAME" = "v$(python3 -c 'from wheels.compiler import VERSION; print(VERSION)')"
      - id: read
        run: echo "rows=$(python3 -m wheels.variants released)" >> "$GITHUB_OUTPUT"

  wheels:
    needs: table
    runs-on: ubuntu-24.04
    strategy:
      matrix:
        row: ${{ fromJSON(needs.table.outputs.rows) }}
    steps:
      - uses: actions/checkout@v6
      - uses: ./.github/actions/prepare
      - run: nox -s "manylinux($ROW)"
        env:
          ROW: ${{ matrix.row }}
      - uses: actions/upload-artifact@v7
        with:
          name: ${{ matrix.row }}
          path: wheelhouse/*.whl
          if-no-files-found: error

  publish:
    needs: [ci, gpu, wheels]
    # The GPU tests may have been skipped, but must not have failed.
    if: ${{ !cancelled() && needs.ci.result == 'success' && needs.wheels.result == 'success' && contains(fromJSON('["success", "skipped"]'), needs.gpu.result) }}
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0 # This also fetches the branch gh-pages.
      - uses: actions/download-artifact@v8
        with:
          path: dist
          merge-multiple: true
      - run: pipx run build --sdist && python3 -m wheels.page dist
      - name: Create the release
        run: |
          page=$(python3 -c 'from wheels.page import project_urls; print(project_urls()["Release files"])')
          gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --generate-notes \
            --notes "Install with \`--find-links $page\`, as docs/install.md describes. $GPU_TESTS"
        env:
          GH_TOKEN: ${{ github.token }}
          GPU_TESTS: ${{ needs.gpu.outputs.passed == 'true' && 'The GPU tests ran on this commit and passed.' || '**The GPU tests did not run on this commit**, because the repository has no GPU runner.' }}
      # GitHub serves a release's own files as binary data, and installers read links only from HTML.
      - name: Publish the page for --find-links
        run: |
          cp dist/index.html "$RUNNER_TEMP"
          git switch gh-pages || git switch --orphan gh-pages
          install -D -m 644 "$RUNNER_TEMP/index.html" "$GITHUB_REF_NAME/index.html"
          git add "$GITHUB_REF_NAME"
          git -c user.name="$GITHUB_ACTOR" -c user.email="$GITHUB_ACTOR@users.noreply.github.com" \
            commit --message "Add the page of $GITHUB_REF_NAME"
          git push origin gh-pages
