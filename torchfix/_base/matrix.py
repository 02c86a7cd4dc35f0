"""Generated from compat_matrix.yaml by `./dev generate`: loading YAML takes 40 ms."""

LAYOUTS = {
    "torch-0.4": ("0.4", "0.4"),
    "torch-1.0": ("1.0", "1.0"),
    "torch-1.1": ("1.1", "1.1"),
    "torch-1.2": ("1.2", "1.2"),
    "torch-1.3": ("1.3", "2.16"),
    "torchdata-0.11": ("0.11", "0.11"),
    "mxnet-1.3": ("1.3", "1.3"),
    "mxnet-1.4": ("1.4", "1.5"),
    "mxnet-1.6": ("1.6", "1.9"),
}
