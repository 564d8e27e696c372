"""The page at `/`, and its figures at `/v1/usage`."""
