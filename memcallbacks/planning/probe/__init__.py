"""Profiles one training step of a live model."""
