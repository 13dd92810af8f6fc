"""The verdict on a run, and its renderings: the terminal, the model card and the report."""
