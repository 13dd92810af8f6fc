# A smaller model that answers as its teacher does. docs/ship.md is the guide.
#   python -m pretrain --config smaller.yaml --teacher MODEL --keep-layers 3 --train-data MY_TEXT --save runs/small
# MODEL is a masked language model, an embedder, a classifier, a tagger, or a run. The text needs no labels.
# Add --score-on MY_TASK to score every form on your task, and --distil-drop-unused-tokens for fewer megabytes.
modes: distil
always_mlm: false
train_tokens: auto

batch_size: auto
seq_length: 256
lr: auto
warmup: 0.05
weight_decay: 0
# The student has an exact target, which dropout would only blur. The export has the teacher's rates.
hidden_dropout: 0
attention_dropout: 0
eval_rows: 64
