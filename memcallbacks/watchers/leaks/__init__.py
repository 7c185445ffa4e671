"""The live search for the variable that leaks."""
