"""Ways to see a flow or a run: diagrams, the run viewer, notebook display and progress."""
