"""The sections of `benches/run`. The docstring of each one's function is its method in the report."""
