"""The life of a fit, and what every adapter shares."""
