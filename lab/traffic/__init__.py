"""What the gateway recorded, as tables to learn from."""
