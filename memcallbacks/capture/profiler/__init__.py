"""Recording through torch's profiler."""
