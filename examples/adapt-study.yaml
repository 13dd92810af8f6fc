# What helps when BERT-Tiny is adapted to biomedical text? Six ways to spend the same 6M tokens. docs/results.md has the
# results and the sources of the data. For a study of your own, change the paths.
#   python -m pretrain compare --config examples/adapt-study.yaml
save: runs/adapt-study
seeds: [1]
base:
  init: google/bert_uncased_L-2_H-128_A-2
  masking: word
  batch_size: 32
  seq_length: 128
  lr: 1e-3
  warmup: 0.06
  train_data: biomed/corpus/train
  valid_data: {biomed: biomed/corpus/valid.jsonl, wikitext: corpus/wikitext-2/valid.txt}
variants:
  domain:
    stages: [{tasks: {mlm: 6M}}]
  task:
    train_data: &task [biomed/bc5cdr/train.tsv, biomed/chemprot/train.jsonl, biomed/abstract-roles/train.jsonl]
    stages: [{tasks: {mlm: 6M}}]
  both: &both
    stages:
      - {tasks: {mlm: 3M}}
      - &last {tasks: {mlm: 3M}, train_data: *task, rewarm: true}
  replay: {<<: *both, replay_data: corpus/enwiki, replay_share: 0.15}
  new-words: {<<: *both, new_words: 1000}
  auxiliary:
    stages:
      - {tasks: {rg: 1M, so: 1M, tf_idf: 1M}}
      - *last
glue: # no test files: choices are made on dev
  tasks: []
  seeds: [1, 2, 3]
  lr: 1e-3
  max_epochs: 4
  extra_tasks:
    bc5cdr: {train: biomed/bc5cdr/train.tsv, dev: biomed/bc5cdr/dev.tsv}
    chemprot: {train: biomed/chemprot/train.jsonl, dev: biomed/chemprot/dev.jsonl}
    abstract-roles: {train: biomed/abstract-roles/train.jsonl, dev: biomed/abstract-roles/dev.jsonl}
