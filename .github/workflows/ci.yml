name: CI

on:
  push:
    branches: [main]
  pull_request:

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
          python-version-file: .python-version
      - name: Free disk space for two CUDA builds of torch
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android
      - run: .ci/run
        env:
          PIP_NO_CACHE_DIR: "1"
