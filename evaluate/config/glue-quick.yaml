# A first look at a base-size model: the four small tasks, one setting and one seed.
# Scores on these tasks move by points from seed to seed, so use more seeds before comparing two models.
tasks: [cola, mrpc, stsb, rte]
max_epochs: 3
max_seq_length: 128
batch_size: 32
lr: 3e-5
seeds: [1]
