"""Arguments in, calls out. Each command imports what it needs when it runs, so `--help` is instant."""
