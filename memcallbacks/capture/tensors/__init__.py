"""Finds live tensors, and gives them the names of their models."""
