"""A run's corpora, and the rows that each step takes from them."""
