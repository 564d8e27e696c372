"""The gateway as a process: its port, workers, reloads and shutdown."""
