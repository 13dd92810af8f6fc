"""Stock transformers encoders as the trainer and the harness run them."""
