# The demo: no network, no data, a minute or two on two cores.
# A small encoder learns from the English in Python's own documentation, with a tokenizer trained on the spot.
train_data: [builtin:python-docs]
split: 95,5
vocab_size: 2048
save: runs/demo

family: modernbert # which, from scratch and in so short a run, learns far more than BERT does
num_layers: 2
hidden_size: 128

batch_size: 16
seq_length: 64
lr: 2e-3
warmup: 0.05

# MLM joins every step. Each stage brings in a task, and replays the earlier ones so that they are not forgotten.
always_mlm: true
stages:
  - name: capitals
    tasks: {cap: 300k}
  - name: keywords
    tasks: {cap: 100k, tf_idf: 300k}
  - name: topics
    tasks: {cap+tf_idf: 150k, rg: 450k}

# The hand-off to the fine-tuning harness, on a small task from the same text. It is not GLUE.
glue: {demo_task: true, max_epochs: 2, lr: 5e-4, seeds: [1], max_seq_length: 64}
