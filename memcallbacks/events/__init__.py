"""Plain events, and the one decoder that turns them into operator rows and storage lifetimes."""
