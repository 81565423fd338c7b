name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        machine: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
        python: ["3.11", "3.14"]
    runs-on: ${{ matrix.machine }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install -e ".[test]"
      - run: flowrt doctor
      # The whole suite also tests what only Linux has, such as control groups and /proc.
      - if: runner.os == 'Linux'
        run: pytest -n auto
      - if: runner.os != 'Linux'
        run: pytest -n auto "@.ci/portable-tests.txt"
