# TSV, WebDataset and XML, for more than one pass.
sources:
  table: {path: data/notes.tsv}
  samples: {path: "data/samples-*.tar", transforms: [format: "{{ txt }} ({{ json.shelf }})"]}
  pages: {path: "data/pages/*.xml", transforms: [format: "{{ xml }}"]}
transforms: [shuffle: 12, tokenize: bytes, pack: 40]
training: {num_steps: 40, global_batch_size: 8, lanes: 4}
