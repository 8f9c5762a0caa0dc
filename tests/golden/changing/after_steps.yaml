include: sources.yaml
seed: 1
sources:
  table: {path: ../more/data/notes.tsv}
training: {epochs: 1, global_batch_size: 4, lanes: 2, tail: pad, continue_from: skipping.state.json}
