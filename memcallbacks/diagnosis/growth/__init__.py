"""Memory that rises and stays: leaks, jumps, and growth on the host."""
