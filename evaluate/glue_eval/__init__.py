"""Fine-tune and score a transformers encoder on GLUE."""
