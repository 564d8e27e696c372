"""The ways to run the first layers of an encoder. Each turns token ids into hidden states."""
