# Adapt a hub model to your own text, with whole-word MLM. docs/adapt.md is the guide.
#   python -m pretrain --config domain.yaml --train-data MY_TEXT --save runs/mine
# Add --task-data MY_TASK/train.jsonl for a last stage on the task's own text, and --replay-data GENERAL_TEXT to forget less.
# The rate and shape are for a base-sized model on one GPU. A small model needs a much higher rate; on a CPU, add:
#   --init google/bert_uncased_L-2_H-128_A-2 --lr 1e-3 --batch-size 32 --seq-length 128
init: google-bert/bert-base-uncased
modes: mlm
masking: word
passes: 3
task_passes: 10
replay_share: 0.15

batch_size: 64
seq_length: 256
micro_batch_size: 32
lr: 5e-5
warmup: 0.06
