"""Continual multi-task pretraining for BERT-style encoders."""
