"""Predictions and prices in, a decision out."""
