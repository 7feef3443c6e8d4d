name: newest

# So that a release of vLLM is tested on the day that it appears.
on:
  schedule:
    - cron: "23 5 * * *"
  workflow_dispatch:

jobs:
  newest:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
      - run: scripts/next-release latest --work-dir "$RUNNER_TEMP/logs" | tee -a "$GITHUB_STEP_SUMMARY"
        shell: bash # With pipefail.
