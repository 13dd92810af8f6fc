# ModernBERT-base from scratch, with modern.yaml's choices, in steps that fill eight GPUs of 80 GB.
#   torchrun --nproc-per-node 8 -m pretrain --config eight-gpus.yaml --train-data CORPUS --save runs/base
# It has not run on a GPU, and its rate is not tuned. `python -m pretrain check`, with the same flags, says how long the
# run will take and which micro_batch_size fits smaller GPUs.
family: modernbert
vocab_size: 32768
modes: mlm
train_tokens: 100B

batch_size: 2048 # 131,072 tokens a step for each GPU
seq_length: 512
mask_rate: 0.3
micro_batch_size: 64
compile: true
num_workers: 4

optimizer: muon
lr: 1e-3
warmup: 0.02
lr_decay_style: wsd
