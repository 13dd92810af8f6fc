"""Loads GLUE's tasks and the user's own, as the harness's settings name them."""
