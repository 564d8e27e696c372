"""A backend that asks a model several times and gives one of the answers."""
