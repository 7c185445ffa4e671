"""What the `MemoryBudget` callbacks of all frameworks share."""
