"""Map the argument names of transformers' example scripts to this project's settings."""

from collections.abc import Container

# (transformers' names, our names in the trainer or the harness, a note on any difference)
TABLE = [
    ("learning_rate", "lr", ""),
    ("output_dir", "save", ""),
    ("overwrite_output_dir", "save", "; a run is never overwritten, so give a new folder"),
    ("resume_from_checkpoint", "load", "; the same command resumes by itself"),
    ("model_name_or_path", "init model", ""),
    ("model_revision", "init model", ", as NAME@REVISION"),
    ("config_name config_overrides", "bert_config_file", ""),
    ("tokenizer_name", "tokenizer", ""),
    ("train_file", "train_data extra_tasks", ""),
    ("dataset_name dataset_config_name", "train_data data_dir", ", with files on disk"),
    ("validation_file eval_file", "valid_data extra_tasks", ""),
    ("validation_split_percentage", "split", ", as in 95,5"),
    ("task_name", "tasks", ""),
    ("line_by_line", "text_layout", ", set to lines"),
    ("max_seq_length block_size", "seq_length", ""),
    ("mlm_probability", "mask_rate", ""),
    ("whole_word_mask", "masking", ", set to word"),
    ("max_steps max_train_steps", "train_tokens", ": steps x batch_size x seq_length"),
    ("max_train_samples", "train_tokens", ""),
    ("max_eval_samples", "eval_rows", ""),
    ("num_train_epochs", "passes max_epochs", ""),
    (
        "per_device_train_batch_size per_gpu_train_batch_size",
        "batch_size",
        ", which counts the rows of all ranks",
    ),
    (
        "gradient_accumulation_steps",
        "micro_batch_size",
        ", the rows of one forward pass; batch_size is the step's",
    ),
    ("per_device_eval_batch_size auto_find_batch_size", "micro_batch_size", ""),
    ("gradient_checkpointing", "checkpoint_activations", ""),
    ("warmup_steps warmup_ratio num_warmup_steps", "warmup", ", a fraction"),
    ("lr_scheduler_type", "lr_decay_style", ""),
    ("optim", "optimizer", ""),
    ("adam_epsilon", "adam_eps", ""),
    ("max_grad_norm", "clip_grad", ""),
    ("fp16 bf16 tf32 dtype torch_dtype", "precision", ""),
    ("torch_compile", "compile", ""),
    ("attn_implementation", "attention", ""),
    ("save_steps save_strategy checkpointing_steps", "save_iters", ", in steps"),
    ("save_total_limit", "keep_checkpoints", ""),
    ("eval_steps eval_strategy evaluation_strategy", "eval_tokens val_interval", ""),
    ("logging_steps logging_strategy", "log_interval", ", in tokens"),
    ("report_to logging_dir", "tensorboard", ", or wandb_project"),
    ("load_best_model_at_end", "patience", ""),
    ("dataloader_num_workers preprocessing_num_workers", "num_workers", ""),
    ("ddp_timeout", "distributed_timeout_s", ""),
    ("ddp_backend", "distributed_backend", ""),
    ("data_seed", "seed seeds", ""),
]
UNNEEDED = (
    "do_train",
    "do_eval",
    "pad_to_max_length",
    "overwrite_cache",
    "streaming",
    "use_fast_tokenizer",
)


def translate(word: str, valid: Container[str]) -> str:
    """Return a hint, with a leading space, that names our equivalent of `word` if it is `valid`."""
    name = word.lstrip("-").replace("-", "_")
    for theirs, ours, difference in TABLE:
        for key in ours.split():
            spelling = "--" + key.replace("_", "-") if word.startswith("-") else key
            if name in theirs.split() and spelling in valid:
                return f" Here it is '{spelling}'{difference}."
    return " It is not needed here; leave it out." if name in UNNEEDED else ""
