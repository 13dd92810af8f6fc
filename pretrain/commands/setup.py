from pretrain.training.setup import OneProcess, ReadyRun, set_up  # noqa: F401
