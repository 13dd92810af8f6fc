# ModernBERT-base from scratch on rows of 1,024 tokens, extended to 8,192 in a last stage, on eight GPUs of 80 GB.
#   torchrun --nproc-per-node 8 -m pretrain --config long-rows.yaml --train-data CORPUS --save runs/long
# It has not run on a GPU, and its rate is not tuned. A row's documents never see each other, so the last stage teaches
# only as far as yours are long: give it a train_data of its own if most are short.
family: modernbert
vocab_size: 32768
mask_rate: 0.3
attention: unpadded # a dense mask would take gigabytes a row
compile: true
num_workers: 4

optimizer: muon
lr: 1e-3
warmup: 0.02
lr_decay_style: wsd # so that the long rows begin at the full rate
cooldown: 0.1

# Both stages have 1,048,576 tokens in a step, and 32,768 in a forward pass.
stages:
  - {name: short, seq_length: 1024, batch_size: 1024, micro_batch_size: 32, tasks: {mlm: 85B}}
  - {name: long, seq_length: 8192, batch_size: 128, micro_batch_size: 4, tasks: {mlm: 15B}}
