# The demo: no network, no data, a minute or two on two cores.
# A small encoder learns from the English in Python's own documentation, with a tokenizer trained on the spot.
train_data: [builtin:python-docs]
split: 95,5
vocab_size: 2048
save: runs/demo

num_layers: 2
hidden_size: 128
hidden_dropout: 0
attention_dropout: 0

batch_size: 32
seq_length: 64
lr: 2e-3
warmup: 0.05

# MLM joins every step. Each stage brings in a task, and replays the earlier ones so that they are not forgotten.
always_mlm: true
stages:
  - name: words
    tasks: {cap: 400k}
  - name: topics
    tasks: {cap: 100k, rg: 500k}
  - name: weights
    tasks: {cap: 100k, rg: 200k, tf_idf+so: 400k}

# The hand-off to the fine-tuning harness, on a small task from the same text. It is not GLUE.
glue: {demo_task: true, max_epochs: 2, lr: 5e-4, seeds: [1], max_seq_length: 64}
