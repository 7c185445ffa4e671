"""Pure functions from stored tables to answers."""
