# Checks a GPU kernel on each push to main, and fuzzes it with fresh cases every night. It does not run on
# pull requests: a self-hosted runner must not execute the code of forks.
name: Verify kernels on a GPU

on:
  push:
    branches: [main]
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: fla-verify-gpu

jobs:
  verify:
    runs-on: ${{ vars.GPU_RUNNER || 'self-hosted' }}  # the label of a Linux runner with a GPU
    timeout-minutes: 90
    env:
      KERNEL: my_kernels.py:chunk_gated_delta_rule
      BUDGET: ${{ github.event_name == 'schedule' && '40m' || '3m' }}
    steps:
      - uses: actions/checkout@v4
        with:
          submodules: true
      - name: Install
        run: |
          nvidia-smi
          python3 -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install -r requirements.txt ./third_party/fla-verify
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"

      - name: Check the suite
        run: |
          mkdir -p reports
          fla-verify check gated_delta_rule --impl "$KERNEL" \
            --junit reports/check.xml --html reports/check.html --markdown reports/check.md
      - name: Fuzz
        run: |
          fla-verify fuzz gated_delta_rule --impl "$KERNEL" --seed "$GITHUB_RUN_NUMBER" --budget "$BUDGET" \
            --json reports/fuzz.json --junit reports/fuzz.xml --html reports/fuzz.html --markdown reports/fuzz.md

      - name: Write the job summary
        if: ${{ !cancelled() && hashFiles('reports/*.md') != '' }}
        run: cat reports/*.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: fla-verify-gpu
          path: reports
