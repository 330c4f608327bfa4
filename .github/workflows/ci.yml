name: ci

on:
  push:
  schedule:
    # `.ci/run` installs the newest transformers, so this finds a release that breaks us.
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # `.ci/run` gets the oldest Python and actionlint from conda-forge.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: .ci/run
        env:
          PIP_NO_CACHE_DIR: "1" # the runner's disk is small, and torch is large
