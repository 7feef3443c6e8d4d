name: tests

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  quick:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
      - run: scripts/test --quick

  all:
    needs: quick
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      matrix:
        command: [scripts/test, scripts/bench sweeps]
    steps:
      - name: Make room for the vLLM environments
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - name: Let the tests of Mooncake load libibverbs and create a network namespace
        run: |
          sudo apt-get install --yes libibverbs1
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - uses: actions/checkout@v6
      - run: ${{ matrix.command }}
