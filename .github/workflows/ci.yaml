name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    # .ci/run needs Debian and root, and its tests create network and mount namespaces.
    container:
      image: python:3.11-bookworm
      options: --privileged --shm-size 4g
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Let root's git read the runner's checkout
        run: git config --global --add safe.directory '*'
      - run: bash .github/fetch-shared ../shared
      - run: bash .ci/run
