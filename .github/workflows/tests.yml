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
          create-args: python=${{ matrix.python }}
      - run: ./dev matrix --drop ${{ matrix.row }}
        shell: bash -el {0}

  frameworks:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: ./dev frameworks
