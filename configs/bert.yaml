# Classic BERT-base: MLM and next-sentence prediction, 900,000 steps at length 128 and then 100,000 at 512.
#   torchrun --nproc-per-node 8 -m pretrain --config bert.yaml --train-data CORPUS --save runs/bert
# These are the paper's figures, and its 256 short rows give each of eight GPUs only 4,096 tokens a step. To fill them,
# raise batch_size to 2048 and lr to 4e-4, and set micro_batch_size to what fits the long rows, such as 64.
tokenizer: google-bert/bert-base-uncased
batch_size: 256
lr: 1e-4
warmup: 0.01
stages:
  - name: short
    seq_length: 128
    max_preds_per_seq: 20
    tasks: {nsp: 29491.2M}
  - name: long
    seq_length: 512
    max_preds_per_seq: 80
    tasks: {nsp: 13107.2M}
