"""Tokenise a task's texts into rows of ids. Importing this package does not import torch."""
