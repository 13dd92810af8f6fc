# Adapt a hub model to your own text, with whole-word MLM.
#   python -m pretrain --config domain.yaml --train-data MY_TEXT --save runs/mine
# It is sized for one GPU. On a CPU, add: --init google/bert_uncased_L-2_H-128_A-2 --train-tokens 2M
init: google-bert/bert-base-uncased
modes: mlm
masking: word
train_tokens: 100M # the log says how many passes over your text this is

batch_size: 64
seq_length: 256
micro_batch_size: 32
lr: 5e-5
warmup: 0.06
