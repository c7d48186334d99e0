"""Times jaxdecode beside its peers. Run it as `python -m benchmarks`."""
