name: Newest vLLM

on:
  schedule:
    - cron: "23 5 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  compare:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip download --no-deps --only-binary vllm --dest wheels vllm
      - name: List the code that the plugin relies on and that has changed
        # With pipefail, so that a difference fails the run.
        shell: bash
        run: python -m scripts.vllm_record diff wheels/vllm-*.whl | sed 's/^/    /' | tee "$GITHUB_STEP_SUMMARY"
