"""Run one trial: fine-tune a model on a task with one set of hyperparameters and one seed."""
