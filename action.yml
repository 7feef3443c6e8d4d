name: ehs-repro
description: Check vLLM's hidden-state extraction for silent corruption, on a runner with no GPU.

inputs:
  vllm:
    description: The vLLM to test. Give a release such as 0.22.0, latest, or the path of a wheel or a checkout.
    default: latest
  base:
    description: The release that supplies the dependencies for a wheel or a checkout. Defaults to the nearest release.
    default: ""
  command:
    description: The ehs-repro command to run, one of run-all, models and check.
    default: run-all
  arguments:
    description: Further arguments for the command, split and quoted as in a shell.
    default: ""

outputs:
  json:
    description: The path of the JSON report.
    value: ${{ runner.temp }}/ehs-repro/report.json

runs:
  using: composite
  steps:
    - name: Install ehs-repro, and choose the release
      id: install
      shell: bash
      env:
        INPUT_VLLM: ${{ inputs.vllm }}
        INPUT_BASE: ${{ inputs.base }}
      run: '"$GITHUB_ACTION_PATH/scripts/action" install'

    - name: Restore the release's environment
      id: cache
      uses: actions/cache/restore@v5
      with:
        path: ${{ runner.temp }}/ehs-repro/cache/envs
        key: ${{ steps.install.outputs.key }}

    - name: Run the cases
      id: cases
      shell: bash
      env:
        INPUT_VLLM: ${{ inputs.vllm }}
        INPUT_COMMAND: ${{ inputs.command }}
        INPUT_ARGUMENTS: ${{ inputs.arguments }}
        RELEASE: ${{ steps.install.outputs.release }}
      run: '"$GITHUB_ACTION_PATH/scripts/action" run'

    # Saved by a step of its own, because a job that finds a bug fails.
    - name: Save the release's environment
      if: ${{ !cancelled() && steps.cache.outputs.cache-hit != 'true' && steps.cases.outputs.installed == 'true' }}
      uses: actions/cache/save@v5
      with:
        path: ${{ runner.temp }}/ehs-repro/cache/envs
        key: ${{ steps.install.outputs.key }}
