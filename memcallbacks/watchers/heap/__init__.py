"""Follows references from variables to the tensors that they keep alive."""
