"""Ways to see a flow or a run: diagrams, the run viewer, notebook display and progress.

flow, plan or trace -> outline -> (folded) -> picture -> DOT -> SVG, PNG, PDF -> viewer, notebook
                                                      -> Mermaid
"""


class DrawError(RuntimeError):
    """Graphviz is missing, or could not lay a diagram out."""
