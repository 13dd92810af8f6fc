"""The model card of an export."""

from pathlib import Path
from typing import Any

from data_utils.support.options import format_count
from pretrain.storage.checkpoint import Checkpoint
from pretrain.tasks import MLM


def model_card(saved: Checkpoint, config: Any) -> str:
    plan, init, left = saved.run["plan"], saved.run["init"], saved.progress.tokens
    origin = f"from `{Path(init).name if Path(init).is_absolute() else init}`" if init else "from scratch"
    rows = []
    for stage in plan["stages"]:
        tasks = ", ".join(f"{key} {format_count(tokens)}" for key, tokens in stage["tasks"].items())
        shape, done = f"{stage['batch_size']} x {stage['seq_length']}", min(left, stage["tokens"])
        rows.append(f"| {stage['name']} | {tasks} | {', '.join(stage['data'])} | {shape} | {done:,} |")
        left -= done
    always = f" `{MLM}` joined every step." if plan["always"] else ""
    return "\n".join(
        [
            "---\nlibrary_name: transformers\npipeline_tag: fill-mask\n---\n",
            f"# A {config.model_type} encoder of {config.num_hidden_layers} layers x {config.hidden_size}\n",
            f"Trained {origin} with continual-pretrain, for {saved.progress.step:,} of {plan['steps']:,} planned steps "
            f"({saved.progress.tokens:,} tokens).{always}\n",
            "| Stage | Planned tasks and tokens | Data | Rows | Tokens trained |\n|---|---|---|---|---|",
            *rows,
            "\nLoad it with `AutoTokenizer` and `AutoModel`, or any other of transformers' classes.\n",
        ]
    )
