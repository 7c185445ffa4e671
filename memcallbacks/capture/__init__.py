"""Reads the live process. `sampler.Sampler` is its one door for a fit."""
