"""The graph: immutable tensors, structured ops and their scalar bodies."""
