"""The statistics of training: arrays in, weights out."""
