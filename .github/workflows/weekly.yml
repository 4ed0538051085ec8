# Says which of the plugin's assumptions the newest vLLM breaks, and runs the tests that are too
# slow for every push.
name: Weekly

on:
  schedule:
    - cron: "23 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  assumptions:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Fetch the tested release, the newest release and the main branch
        run: |
          tested=$(sed -n 's/^vllm_version=//p' ci/common.sh)
          pip install --no-deps --no-compile --target "$RUNNER_TEMP/tested" "vllm==$tested"
          pip install --no-deps --no-compile --target "$RUNNER_TEMP/newest" vllm
          git clone --depth 1 https://github.com/vllm-project/vllm "$RUNNER_TEMP/main"
      - name: The main branch, as a warning of what is to come
        continue-on-error: true
        run: ci/check_vllm.py "$RUNNER_TEMP/main" --since "$RUNNER_TEMP/tested"
      - name: The newest release
        run: ci/check_vllm.py "$RUNNER_TEMP/newest" --since "$RUNNER_TEMP/tested"

  regression:
    runs-on: ubuntu-24.04
    timeout-minutes: 150
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: sudo apt-get update && sudo apt-get install -y --no-install-recommends prometheus
      - run: ci/regression
      - run: ci/with-vllm 0.35.0 pytest -n 2 tests/engine
        if: ${{ !cancelled() }}
