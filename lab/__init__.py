"""Offline work: tables, collecting, grading, training and evaluation."""
