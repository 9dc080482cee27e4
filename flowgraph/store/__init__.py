"""Where runs are kept. All SQL is in this package."""
