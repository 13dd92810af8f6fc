# Do the auxiliary tasks, or their schedule, matter? MLM alone against three schedules, from BERT-Tiny.
#   torchrun --nproc-per-node 2 -m pretrain compare --config study.yaml --train-data CORPUS
save: runs/study
seeds: [1, 2, 3]
base:
  init: google/bert_uncased_L-2_H-128_A-2
  modes: mlm,rg,so,tf_idf
  always_mlm: true
  train_tokens: 983040 # 240 steps, which every schedule divides evenly
  batch_size: 32
  seq_length: 128
  lr: 3e-4
  warmup: 0.1
  split: 97,3
  eval_rows: 512
variants:
  mlm: {modes: mlm}
  sum: {schedule: sum}
  sequential: {schedule: sequential}
  continual: {schedule: continual}
glue: {config: glue-small.yaml, tasks: [stsb, mrpc]}
