"""Metrics, kept trials, and the results and predictions that are drawn from them."""
