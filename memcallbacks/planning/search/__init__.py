"""The memory model of a training step, and the searches over it. Pure: nothing here touches torch."""
