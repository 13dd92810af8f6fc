"""The tasks that train an embedder for search. Importing this registers them."""

from pretrain.tasks.search import contrast, ranking, untrained  # noqa: F401
