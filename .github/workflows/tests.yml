name: tests

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 1" # every Monday
  workflow_dispatch:

permissions:
  contents: read

jobs:
  tox:
    name: ${{ matrix.envs }} on ${{ matrix.os }}, Python ${{ matrix.python }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, python: "3.14", envs: "lint,docs,installs" }
          - { os: ubuntu-latest, python: "3.11", envs: "torch,jax" }
          - { os: ubuntu-latest, python: "3.11", envs: "third-party,postgresql,mpi" }
          - { os: ubuntu-latest, python: "3.10", envs: "py310-pytest84,py310-pytestlatest" }
          - { os: ubuntu-latest, python: "3.11", envs: "py311-pytest84,py311-pytestlatest" }
          - { os: ubuntu-latest, python: "3.12", envs: "py312-pytest84,py312-pytestlatest" }
          - { os: ubuntu-latest, python: "3.13", envs: "py313-pytest84,py313-pytestlatest" }
          - { os: ubuntu-latest, python: "3.14", envs: "py314-pytest84,py314-pytestlatest" }
          - { os: ubuntu-latest, python: "3.15", envs: "py315-pytest84,py315-pytestlatest" }
          # The other tests check what only Linux guarantees.
          - { os: macos-latest, python: "3.10", envs: portable }
          - { os: macos-latest, python: "3.14", envs: portable }
          - { os: windows-latest, python: "3.10", envs: portable }
          - { os: windows-latest, python: "3.14", envs: portable }
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # one test installs from the git URL
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - if: contains(matrix.envs, 'postgresql')
        run: echo "MPH_POSTGRESQL_BIN=$(pg_config --bindir)" >> "$GITHUB_ENV"
      # The tests with two hosts need user namespaces.
      - if: runner.os == 'Linux'
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: python -m pip install tox
      - run: python -m tox -e "${{ matrix.envs }}"

  thorough:
    name: every combination and the slowest tests
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.14"
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: python -m pip install tox
      - run: python -m tox -e newest -- --thorough
