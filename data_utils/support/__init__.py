"""Plumbing: errors, the console, atomic files, options and the hub."""
