"""A compiled flow in words: `explain` and the warnings."""
