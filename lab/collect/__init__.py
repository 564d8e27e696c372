"""Send prompts to every backend, keep the answers, and grade them into a RESULTS table."""
