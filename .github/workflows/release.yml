# A tag such as sot-core-v0.1.0 builds that one package and attaches it to a GitHub release.
name: release

on:
  push:
    tags: ["sot-core-v*", "sot-export-v*", "sot-guards-v*", "sot-psdb-v*"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with:
          python-version: "3.11"
      - name: Check that the tag names the package's version
        run: |
          package="${GITHUB_REF_NAME%-v*}"
          echo "PACKAGE=$package" >>"$GITHUB_ENV"
          test "$(uv version --short --project "packages/$package")" = "${GITHUB_REF_NAME##*-v}"
      - run: uv build --sdist --out-dir dist "packages/$PACKAGE"
      - if: env.PACKAGE != 'sot-core'
        run: uv build --wheel --out-dir dist "packages/$PACKAGE"
      - uses: actions/upload-artifact@v4
        with:
          name: dist-portable
          path: dist

  extension-wheels:
    if: startsWith(github.ref_name, 'sot-core-v')
    strategy:
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - run: pipx run cibuildwheel --output-dir dist packages/sot-core
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.os }}
          path: dist

  release:
    needs: [build, extension-wheels]
    # The extension's job is skipped for the other packages.
    if: ${{ !failure() && !cancelled() }}
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/* --repo "$GITHUB_REPOSITORY" --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
