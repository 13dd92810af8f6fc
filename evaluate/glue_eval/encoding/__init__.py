"""Texts as rows of token ids. Tokenising them needs no torch."""
