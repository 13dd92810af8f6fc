"""Loading, running and saving transformers encoders, for both pretraining and fine-tuning."""
