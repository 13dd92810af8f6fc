# For small encoders such as BERT-Tiny, which need a learning rate about ten times that of BERT-base.
tasks: glue
max_epochs: 4
max_seq_length: 128
batch_size: 32
lr: 3e-4
seeds: [1, 2, 3]
