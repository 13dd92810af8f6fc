"""Texts as rows of token ids. Nothing here needs torch."""
