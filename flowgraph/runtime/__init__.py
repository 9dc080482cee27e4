"""Runs a compiled flow. It knows nothing of models or prompts; `frame.py` has the scheduling policy."""
