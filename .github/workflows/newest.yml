name: newest

# This runs daily, so that each new vLLM release is tested within a day.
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
        shell: bash # Naming the shell turns on pipefail, so that `tee` does not hide a failure.
