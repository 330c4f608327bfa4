name: platforms

on:
  push:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  # The same tests that scripts/check_platforms.sh runs by emulation.
  slice:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04-arm, windows-2025, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m pip install --no-cache-dir -e ".[data]" hypothesis pytest
      - run: python -m pytest -m platforms
