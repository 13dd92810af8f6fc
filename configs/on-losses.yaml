# The best model of "On Losses for Modern Language Models" (Aroca-Ouellette and Rudzicz, 2020), at BERT-base size.
#   torchrun --nproc-per-node 8 -m pretrain --config on-losses.yaml --train-data CORPUS --save runs/on-losses
# These are the paper's figures, and they give each of eight GPUs only 2,048 tokens a step. To fill them, raise
# batch_size to 2048 and lr to 4e-4; rg_group stays, so that rg is as hard as it was.
tokenizer: google-bert/bert-base-uncased
modes: mlm,rg,so,tf_idf
schedule: continual
always_mlm: true
train_tokens: 10B # the paper's final model had 32B

batch_size: 128
seq_length: 128
rg_group: 64 # every pair of the step
lr: 1e-4
warmup: 0.01
lr_decay_style: linear
weight_decay: 0.01
