"""The exit statuses. Those after a signal are in signals.py."""

DONE, FAILED, BAD_INPUT, PAUSED = 0, 1, 2, 3
