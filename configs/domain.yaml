# Adapt a model to your own text, with whole-word MLM. docs/adapt.md is the guide.
#   python -m pretrain --config domain.yaml --train-data MY_TEXT --score-on MY_TASK --save runs/mine
# On a CPU, give a small model: --init google/bert_uncased_L-2_H-128_A-2
init: google-bert/bert-base-uncased
modes: mlm
masking: word

# These follow from the model's size and the corpus's.
train_tokens: auto
lr: auto
batch_size: auto
seq_length: auto
micro_batch_size: 32
warmup: 0.06

# The export is averaged with the starting weights to reduce forgetting, for at most 10% of the gain.
blend_cost: auto

# These apply if you give --task-data, or general text as --replay-data.
task_passes: 10
replay_share: 0.15

# MLM would harm an embedder's vectors, so a dense layer after it is fitted for search.
for_embedder:
  {modes: project, always_mlm: false, train_tokens: 2M, batch_size: 64, seq_length: 128, lr: 1e-3,
   micro_batch_size: null, blend_cost: 0}
