"""Optional parts that follow a live fit and write notes, which `diagnosis` explains later."""
