# Every format, shared among lanes, for more than one epoch.
sources:
  files: {path: "data/formats/*"}
  books: {path: data/books.zip, records: paragraphs}
transforms: [shuffle, tokenize: bytes, pack: {length: 48, isolate: true}]
training: {num_steps: 60, global_batch_size: 8, lanes: 3}
