"""Text in, token store out, and the plumbing that both command lines share. Imports no torch."""
