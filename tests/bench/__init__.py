"""The benchmarks: run `python -m tests.bench --help`."""
