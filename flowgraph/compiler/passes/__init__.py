"""The optimizer's passes."""
