# ERNIE 2.0 (Sun et al., 2019): its tasks under its continual schedule, at BERT-base size.
#   torchrun --nproc-per-node 8 -m pretrain --config ernie2.yaml --train-data CORPUS --save runs/ernie2
# These are the paper's figures. They fill eight GPUs; with 80 GB each, raise micro_batch_size to 96.
# Phrases and discourse markers are mined from your corpus. The paper's last task, ir, needs click logs: if you have
# labelled (query, title) pairs, set ir_data and add a stage for it.
tokenizer: google-bert/bert-base-uncased
masking: knowledge
task_embeddings: true

batch_size: 768 # 393,216 tokens a step
seq_length: 512
micro_batch_size: 32
lr: 5e-5
adam_beta2: 0.98
warmup: 0.05

# The `continual` schedule written out, with C = 10,000 steps, so that each new task can have its own warm-up.
stages:
  - {name: capitals, tasks: {cap: 7864.32M}}
  - {name: keywords, rewarm: true, tasks: {cap: 3932.16M, tdr: 11796.48M}}
  - {name: order, rewarm: true, tasks: {cap: 3932.16M, tdr: 3932.16M, reorder: 15728.64M}}
  - {name: distance, rewarm: true, tasks: {cap: 3932.16M, tdr: 3932.16M, reorder: 3932.16M, sd: 19660.8M}}
  - name: discourse
    rewarm: true
    tasks: {cap: 3932.16M, tdr: 3932.16M, reorder: 3932.16M, sd: 3932.16M, discourse: 23592.96M}
