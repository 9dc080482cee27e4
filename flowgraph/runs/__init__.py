"""Starts runs and batches, and reads their results."""
