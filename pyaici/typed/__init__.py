"""Ordinary Python functions as controllers, and batches of runs."""
