"""The level of the CPU allocator, which keeps no count of its own."""
