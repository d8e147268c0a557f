name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "0 5 * * 1"

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run
        env:
          WHEELS: ${{ runner.temp }}/wheels
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: ${{ runner.temp }}/wheels

  nightly-jax:
    if: github.event_name == 'schedule'
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: make .venv/installed-for-tests
      - run: >
          .venv/bin/pip install --upgrade --pre jax jaxlib
          --extra-index-url https://us-python.pkg.dev/ml-oss-artifacts-published/jax/simple/
      - run: make test
