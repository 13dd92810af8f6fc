"""Utilities: errors, console output, atomic files, options, worker processes and the hub."""
