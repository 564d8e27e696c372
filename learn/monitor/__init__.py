"""Spot checks: measure the loss on live traffic, and retreat when the promise is broken."""
