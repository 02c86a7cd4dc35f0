# The one source of version ranges, layouts, Pythons and verified results.
# After a change, run `./dev generate`. Quote versions: YAML reads 1.10 as a number.

# Each layout's first and last release. An unlisted release gets the layout that it fits.
layouts:
  torch-0.4: ["0.4", "0.4"]
  torch-1.0: ["1.0", "1.0"]
  torch-1.1: ["1.1", "1.1"]
  torch-1.2: ["1.2", "1.2"]
  torch-1.3: ["1.3", "2.16"]
  torchdata-0.11: ["0.11", "0.11"]
  mxnet-1.3: ["1.3", "1.3"]
  mxnet-1.4: ["1.4", "1.5"]
  mxnet-1.6: ["1.6", "1.9"]

# A row's name begins with what it installs. `with` adds packages, `ci` puts it in `.ci/run`,
# `wine` runs the Windows builds of Python and torch under Wine, and `gvisor` runs in that sandbox.
# A row with no Python cannot be installed, and `note` says what was done instead.
rows:
  torch-0.4.0:
    note: >-
      Not installed and not run. The adapter was checked against the source page of its
      documentation. Its loader differs from 0.4.1's in the class of the index queues, the lack of a
      watchdog, and where it draws the seed.
  torch-0.4.1:
    note: >-
      Not installed. Its `dataloader.py`, from a public fork of the release, was laid over torch
      1.0.0 on Python 3.6, and the tests pass there. Nothing else of 0.4.1 was run.
  torch-1.0.0: {python: "3.6", with: ["numpy<2"]}
  torch-1.0.1: {python: "3.6", with: ["numpy<2"], ci: true}
  torch-1.1.0: {python: "3.6", with: ["numpy<2"]}
  torch-1.2.0: {python: "3.7", with: ["numpy<2"]}
  torch-1.3.1: {python: "3.7", with: ["numpy<2"]}
  torch-1.4.0: {python: "3.7", with: ["numpy<2"]}
  torch-1.5.1: {python: "3.8", with: ["numpy<2"]}
  torch-1.6.0: {python: "3.8", with: ["numpy<2"]}
  torch-1.7.1: {python: "3.8", with: ["numpy<2"], bench: true}
  torch-1.8.1: {python: "3.9", with: ["numpy<2"]}
  torch-1.9.1: {python: "3.9", with: ["numpy<2"]}
  torch-1.10.2: {python: "3.6", with: ["numpy<2"]}
  torch-1.11.0: {python: "3.10", with: ["numpy<2"]}
  torch-1.12.1: {python: "3.10", with: ["numpy<2"]}
  torch-1.13.1: {python: "3.10", with: ["numpy<2"]}
  torch-2.0.1: {python: "3.11", with: ["numpy<2"]}
  torch-2.1.2: {python: "3.11", with: ["numpy<2"]}
  torch-2.2.2: {python: "3.12", with: ["numpy<2"]}
  torch-2.3.1: {python: "3.12", with: ["numpy"]}
  torch-2.4.1: {python: "3.8", with: ["numpy"]}
  torch-2.5.1: {python: "3.12", with: ["numpy"]}
  torch-2.6.0: {python: "3.13", with: ["numpy"]}
  torch-2.7.1: {python: "3.13", with: ["numpy"]}
  torch-2.8.0: {python: "3.9", with: ["numpy"]}
  torch-2.9.1: {python: "3.13", with: ["numpy"]}
  torch-2.10.0: {python: "3.12", with: ["numpy"]}
  torch-2.11.0: {python: "3.13", with: ["numpy"]}
  torch-2.12.1: {python: "3.12", with: ["numpy"]}
  torch-2.13.0: {python: "3.11", with: ["numpy"], ci: true, bench: true}
  torch-2.14.1: {python: "3.11", with: ["numpy"]}
  torch-2.15.0: {python: "3.15", with: ["numpy"]}
  torch-2.16.0: {python: "3.14", with: ["numpy"]}
  torch-2.14.1-freethreaded: {python: "3.14t", with: ["numpy"]}
  torch-2.13.0-gvisor: {python: "3.11", with: ["numpy"], gvisor: true}
  torch-1.13.1-wine: {python: "3.10", with: ["numpy<2"], wine: true}
  torch-2.14.1-wine: {python: "3.13", with: ["numpy"], wine: true}
  mxnet-1.3.1: {python: "3.6"}
  mxnet-1.4.1: {python: "3.6"}
  mxnet-1.9.1: {python: "3.8", with: ["numpy<1.20"]}

# What `./dev frameworks` installs and tests.
frameworks:
  row: torch-2.13.0
  versions:
    accelerate: "1.16.0"
    datasets: "5.2.0"
    fastai: "2.8.12"
    gevent: "26.9.0"
    h5py: "3.16.0"
    ipykernel: "7.4.0"
    lightning: "2.6.6"
    litdata: "0.2.76"
    monai: "1.6.2"
    numba: "0.68.1"
    timm: "1.0.32"
    torchdata: "0.11.0"
    transformers: "5.27.1"
    webdataset: "1.0.2"

# `./dev matrix` writes everything below this line.
results:
  torch-1.0.0: {"passed": 885, "failed": 0, "doctor": "passes", "stock_fails": ["ctrl_c", "resume", "sigterm", "orphans", "kept_batches"], "date": "2027-01-01"}
  torch-1.0.1: {"passed": 1069, "failed": 0, "doctor": "passes", "stock_fails": ["ctrl_c", "resume", "sigterm", "orphans", "kept_batches"], "date": "2027-01-01"}
  torch-1.1.0: {"passed": 891, "failed": 0, "doctor": "passes", "stock_fails": ["ctrl_c", "resume", "sigterm", "orphans", "kept_batches"], "date": "2027-01-01"}
  torch-1.2.0: {"passed": 924, "failed": 0, "doctor": "passes", "stock_fails": ["ctrl_c", "resume", "sigterm", "orphans", "kept_batches"], "date": "2027-01-01"}
  torch-1.3.1: {"passed": 930, "failed": 0, "doctor": "passes", "stock_fails": ["ctrl_c", "resume", "sigterm", "orphans", "kept_batches"], "date": "2027-01-01"}
  torch-1.4.0: {"passed": 931, "failed": 0, "doctor": "passes", "stock_fails": ["ctrl_c", "resume", "sigterm", "orphans", "kept_batches"], "date": "2027-01-01"}
  torch-1.5.1: {"passed": 942, "failed": 0, "doctor": "passes", "stock_fails": ["ctrl_c", "resume", "sigterm", "orphans", "kept_batches"], "date": "2027-01-01"}
  torch-1.6.0: {"passed": 942, "failed": 0, "doctor": "passes", "stock_fails": ["ctrl_c", "resume", "sigterm", "orphans", "kept_batches"], "date": "2027-01-01"}
  torch-1.7.1: {"passed": 971, "failed": 0, "doctor": "passes", "stock_fails": ["ctrl_c", "resume", "sigterm", "orphans", "kept_batches"], "date": "2027-01-02"}
  torch-1.8.1: {"passed": 968, "failed": 0, "doctor": "passes", "stock_fails": ["ctrl_c", "resume", "sigterm", "orphans", "kept_batches"], "date": "2027-01-01"}
  torch-1.9.1: {"passed": 968, "failed": 0, "doctor": "passes", "stock_fails": ["ctrl_c", "resume", "sigterm", "orphans", "kept_batches"], "date": "2027-01-01"}
  torch-1.10.2: {"passed": 953, "failed": 0, "doctor": "passes", "stock_fails": ["ctrl_c", "resume", "sigterm", "orphans", "kept_batches"], "date": "2027-01-01"}
  torch-1.11.0: {"passed": 967, "failed": 0, "doctor": "passes", "stock_fails": ["ctrl_c", "resume", "sigterm", "orphans", "kept_batches"], "date": "2027-01-01"}
  torch-1.12.1: {"passed": 968, "failed": 0, "doctor": "passes", "stock_fails": ["ctrl_c", "resume", "sigterm", "orphans", "kept_batches"], "date": "2027-01-01"}
  torch-1.13.1: {"passed": 967, "failed": 0, "doctor": "passes", "stock_fails": ["ctrl_c", "resume", "sigterm", "orphans", "kept_batches"], "date": "2027-01-01"}
  torch-2.0.1: {"passed": 967, "failed": 0, "doctor": "passes", "stock_fails": ["ctrl_c", "resume", "sigterm", "orphans", "kept_batches"], "date": "2027-01-01"}
  torch-2.1.2: {"passed": 971, "failed": 0, "doctor": "passes", "stock_fails": ["ctrl_c", "resume", "sigterm", "orphans", "kept_batches"], "date": "2027-01-01"}
  torch-2.2.2: {"passed": 970, "failed": 0, "doctor": "passes", "stock_fails": ["ctrl_c", "resume", "sigterm", "orphans", "kept_batches"], "date": "2027-01-01"}
  torch-2.3.1: {"passed": 970, "failed": 0, "doctor": "passes", "stock_fails": ["ctrl_c", "resume", "sigterm", "orphans", "kept_batches"], "date": "2027-01-01"}
  torch-2.4.1: {"passed": 973, "failed": 0, "doctor": "passes", "stock_fails": ["ctrl_c", "resume", "sigterm", "orphans", "kept_batches"], "date": "2027-01-02"}
  torch-2.5.1: {"passed": 973, "failed": 0, "doctor": "passes", "stock_fails": ["ctrl_c", "resume", "sigterm", "orphans", "kept_batches"], "date": "2027-01-02"}
  torch-2.6.0: {"passed": 975, "failed": 0, "doctor": "passes", "stock_fails": ["ctrl_c", "resume", "sigterm", "orphans", "kept_batches"], "date": "2027-01-02"}
  torch-2.7.1: {"passed": 975, "failed": 0, "doctor": "passes", "stock_fails": ["ctrl_c", "resume", "sigterm", "orphans", "kept_batches"], "date": "2027-01-02"}
  torch-2.8.0: {"passed": 974, "failed": 0, "doctor": "passes", "stock_fails": ["ctrl_c", "resume", "sigterm", "orphans", "kept_batches"], "date": "2027-01-01"}
  torch-2.9.1: {"passed": 973, "failed": 0, "doctor": "passes", "stock_fails": ["ctrl_c", "resume", "sigterm", "orphans", "kept_batches"], "date": "2027-01-01"}
  torch-2.10.0: {"passed": 973, "failed": 0, "doctor": "passes", "stock_fails": ["ctrl_c", "resume", "sigterm", "orphans", "kept_batches"], "date": "2027-01-01"}
  torch-2.11.0: {"passed": 972, "failed": 0, "doctor": "passes", "stock_fails": ["ctrl_c", "resume", "sigterm", "orphans", "kept_batches"], "date": "2027-01-01"}
  torch-2.12.1: {"passed": 972, "failed": 0, "doctor": "passes", "stock_fails": ["ctrl_c", "resume", "sigterm", "orphans", "kept_batches"], "date": "2027-01-01"}
  torch-2.13.0: {"passed": 1166, "failed": 0, "doctor": "passes", "stock_fails": ["ctrl_c", "resume", "sigterm", "orphans", "kept_batches"], "date": "2027-01-01"}
  torch-2.14.1: {"passed": 974, "failed": 0, "doctor": "passes", "stock_fails": ["ctrl_c", "resume", "sigterm", "orphans", "kept_batches"], "date": "2027-01-01"}
  torch-2.15.0: {"passed": 974, "failed": 0, "doctor": "passes", "stock_fails": ["ctrl_c", "resume", "sigterm", "orphans", "kept_batches"], "date": "2027-01-01"}
  torch-2.16.0: {"passed": 973, "failed": 0, "doctor": "passes", "stock_fails": ["ctrl_c", "resume", "sigterm", "orphans", "kept_batches"], "date": "2027-01-01"}
  torch-2.14.1-freethreaded: {"passed": 965, "failed": 0, "doctor": "passes", "stock_fails": ["ctrl_c", "resume", "sigterm", "orphans", "kept_batches"], "date": "2027-01-02"}
  torch-2.13.0-gvisor: {"passed": 914, "failed": 0, "doctor": "passes", "stock_fails": ["ctrl_c", "resume", "sigterm", "orphans", "kept_batches"], "date": "2027-01-02"}
  torch-1.13.1-wine: {"passed": 605, "failed": 0, "doctor": "passes", "stock_fails": ["resume", "orphans"], "date": "2027-01-02"}
  torch-2.14.1-wine: {"passed": 611, "failed": 0, "doctor": "passes", "stock_fails": ["resume", "orphans"], "date": "2027-01-01"}
  mxnet-1.3.1: {"passed": 275, "failed": 0, "date": "2027-01-01"}
  mxnet-1.4.1: {"passed": 276, "failed": 0, "date": "2027-01-01"}
  mxnet-1.9.1: {"passed": 276, "failed": 0, "date": "2027-01-01"}
