# From scratch on fewer tokens: the best recipe in docs/results.md, at a size that a CPU can train.
#   python -m pretrain --config modern.yaml --train-data CORPUS --save runs/modern
# A wider model needs a lower rate. one-gpu.yaml makes the same choices at base size.
family: modernbert
num_layers: 2
hidden_size: 128
hidden_dropout: 0
attention_dropout: 0
vocab_size: 8192

train_tokens: 20M
batch_size: 32
seq_length: 128
mask_rate: 0.3

optimizer: muon
lr: 4e-3
warmup: 0.1
lr_decay_style: wsd
