"""Talking to models: the client, the three APIs, usage, the judge and the embedded models."""
