"""Text in, predictions out: the encoder, the heads and the probe folder."""
