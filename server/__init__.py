"""HTTP in, HTTP out: endpoints, forwarding, limits and metrics."""
