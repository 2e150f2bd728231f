# Gates a pull request on a kernel that runs on the CPU: a PyTorch, JAX or NumPy function, or a C plugin.
name: Verify kernels on the CPU

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  verify:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    env:
      KERNEL: my_kernels.py:chunk_gated_delta_rule
    steps:
      - uses: actions/checkout@v4
        with:
          submodules: true
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install
        run: |
          sudo apt-get update
          sudo apt-get install -y libzip-dev
          pip install -r requirements.txt ./third_party/fla-verify

      - name: Check the suite
        run: |
          mkdir -p reports
          fla-verify check gated_delta_rule --impl "$KERNEL" \
            --junit reports/check.xml --html reports/check.html --markdown reports/check.md
      - name: Fuzz
        # A fixed seed and count give every run the same cases, so the gate cannot flake.
        run: |
          fla-verify fuzz gated_delta_rule --impl "$KERNEL" --seed 1 --cases 200 \
            --junit reports/fuzz.xml --html reports/fuzz.html --markdown reports/fuzz.md

      - name: Write the job summary
        if: ${{ !cancelled() && hashFiles('reports/*.md') != '' }}
        run: cat reports/*.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: fla-verify-cpu
          path: reports
