"""Peaks that pass, and what sets each apart."""
