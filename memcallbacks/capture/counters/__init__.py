"""The levels and peaks that allocators, drivers and the kernel keep count of."""
