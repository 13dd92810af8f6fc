# Search your documents, and score the search on your queries. docs/search.md is the guide.
#   python -m pretrain --config search.yaml --train-data MY_TEXT --score-on MY_QUERIES --save runs/mine
init: sentence-transformers/all-MiniLM-L6-v2

# A trained embedder stays as it is, because no training without labels has improved on its fusion
# with BM25. Given --train-tokens 2M or --teacher, a dense layer after it learns the corpus.
for_embedder: {modes: project, train_tokens: 0, batch_size: 64, seq_length: 128, lr: 1e-3}
# Any other encoder is given word vectors that are fitted to the corpus.
for_encoder: {modes: words, train_tokens: 8M, batch_size: 128, seq_length: 128, lr: 2e-3}

# These apply if you name the tasks, as in --modes pairs. An encoder that is no embedder yet needs
# a higher rate: --lr auto.
modes: project
train_tokens: 2M
lr: 2e-5
batch_size: 64
seq_length: auto

always_mlm: false
hidden_dropout: 0
attention_dropout: 0
warmup: 0.05
