name: action

# This also runs on main, to fill the cache that pull requests share. A pull request can restore
# only its own caches and those of its base branch.
on:
  pull_request:
  push:
    branches: [main]

jobs:
  known-bugs:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
      - id: ehs-repro
        uses: ./
        with:
          vllm: 0.22.0
          arguments: --expect-known
      - uses: actions/upload-artifact@v7
        with:
          path: ${{ steps.ehs-repro.outputs.json }}
