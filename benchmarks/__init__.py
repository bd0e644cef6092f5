"""Times vkinfer beside its peers. Run `python -m benchmarks --help`."""
