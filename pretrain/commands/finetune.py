from pretrain.reporting.finetune import (  # noqa: F401
    FineTuning,
    glue_block,
    glue_settings,
    untouched_model,
)
