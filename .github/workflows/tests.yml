name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  lint:
    runs-on: ubuntu-latest
    outputs:
      rows: ${{ steps.rows.outputs.rows }}
    steps:
      - uses: actions/checkout@v4
      - run: ./dev lint
      - id: rows
        run: echo "rows=$(.venv/bin/python tools/matrix.py --jobs)" >> "$GITHUB_OUTPUT"

  matrix:
    needs: lint
    name: ${{ matrix.row }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.lint.outputs.rows) }}
    steps:
      - uses: actions/checkout@v4
      - run: ./dev generate # makes the tools' environment from the runner's own Python
      # setup-python has no 3.6 for current runners, and conda-forge has.
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: row
          create-args: ${{ matrix.conda }}
      - run: ./dev matrix --drop ${{ matrix.row }}
        shell: bash -el {0}

  platforms:
    name: ${{ matrix.os }}, torch ${{ matrix.torch }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120 # Each job and each worker imports torch anew.
    strategy:
      fail-fast: false
      matrix:
        include:
          - {os: windows-latest, python: "3.10", torch: 1.13.1, numpy: numpy<2}
          - {os: windows-latest, python: "3.13", torch: 2.14.1, numpy: numpy}
          - {os: macos-latest, python: "3.13", torch: 2.14.1, numpy: numpy}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install torch==${{ matrix.torch }} "${{ matrix.numpy }}" wrapt pytest pyyaml pip setuptools wheel
      - run: python -m pytest

  frameworks:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: ./dev frameworks
