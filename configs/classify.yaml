# A classifier from a few labels and any amount of unlabelled text. docs/classify.md is the guide.
#   python -m pretrain --config classify.yaml --labels tickets.xlsx --save runs/tickets
# Rows with no label are the unlabelled text, and --train-data adds more.
labels: null
unlabelled_tokens: 300k

# These follow from the text and the labels, as do the stages, init and freeze_layers.
lr: auto
batch_size: auto
seq_length: auto
warmup: 0.1
# Deleted or masked tokens are the only noise. The export has the starting model's rates.
hidden_dropout: 0
attention_dropout: 0
