name: newest

# So that a release of vLLM is tested on the day that it appears.
on:
  schedule:
    - cron: "23 5 * * *"
  workflow_dispatch:

jobs:
  newest:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include:
          - command: run-all
            arguments: --open --slow --races --expect-known
          - command: models
            arguments: --expect-known
    steps:
      - uses: actions/checkout@v6
      - uses: ./
        with:
          vllm: latest
          command: ${{ matrix.command }}
          arguments: ${{ matrix.arguments }}
