"""One trial: a model, a task, a setting and a seed."""
