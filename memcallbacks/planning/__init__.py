"""Makes a model fit. This file stays empty, so that `batch_size` and `split` load without torch."""
