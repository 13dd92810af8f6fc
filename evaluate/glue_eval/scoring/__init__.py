"""Trials, the selection among them, comparisons, and the files that report the results."""
