"""Puts a plan on a live model: drops saved tensors in the forward pass, and rebuilds them for backward."""
