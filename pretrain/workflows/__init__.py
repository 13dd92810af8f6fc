"""Jobs that combine training, fine-tuning and the verdict. The commands call these."""
