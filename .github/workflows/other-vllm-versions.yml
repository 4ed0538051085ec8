# Tells us when a vLLM release changes an internal that the plugin relies on, and runs the engine
# tests on the older version that it supports.
name: Other vLLM versions

on:
  schedule:
    - cron: "23 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  contract:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - name: Make room for vLLM's CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install --no-cache-dir -e '.[test]'
      # Second, so that its pins win over ours.
      - run: pip install --no-cache-dir --upgrade vllm
      - run: pytest tests/engine/test_contract.py

  older:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: ci/setup
      - run: ci/with-vllm 0.34.0 pytest tests/engine
