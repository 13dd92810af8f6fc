# ModernBERT-base from scratch, with modern.yaml's choices, in steps that fill one GPU of 80 GB.
#   python -m pretrain --config one-gpu.yaml --train-data CORPUS --save runs/base
# It has not run on a GPU, and its rate is not tuned. `python -m pretrain check`, with the same flags, says how long the
# run will take and which micro_batch_size fits a smaller GPU.
family: modernbert
vocab_size: 32768
modes: mlm
train_tokens: 10B

batch_size: 256 # 131,072 tokens a step
seq_length: 512
mask_rate: 0.3
micro_batch_size: 64
compile: true
num_workers: 4

optimizer: muon
lr: 1e-3
warmup: 0.05
lr_decay_style: wsd
