# The BERT paper's protocol (Devlin et al., 2019): three epochs at batch size 32, with the best of four learning rates
# on each dev set. Three seeds make that twelve runs a task. The paper leaves WNLI out, and so does its average here.
tasks: glue
max_epochs: 3
batch_size: 32
lr: [5e-5, 4e-5, 3e-5, 2e-5]
seeds: [1, 2, 3]
max_seq_length: 128
optimizer: bert_adam
warmup: 0.1
weight_decay: 0.01
