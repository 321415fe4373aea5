name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # torch-npu needs a CPU build of torch, and PyPI's would fill the disk.
      - run: .ci/run
        env:
          PIP_FIND_LINKS: https://download.pytorch.org/whl/cpu/torch/

  newest-torch:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: ci/setup && ci/newest-torch
        env:
          PIP_FIND_LINKS: https://download.pytorch.org/whl/cpu/torch/

  wheels:
    if: github.ref_type == 'tag' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    env:
      PIP_FIND_LINKS: https://download.pytorch.org/whl/cpu/torch/
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: ci/manylinux
      - run: sudo apt-get update && sudo apt-get install --yes debootstrap debian-archive-keyring
      - run: sudo --preserve-env=PIP_FIND_LINKS ci/old-glibc
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist
