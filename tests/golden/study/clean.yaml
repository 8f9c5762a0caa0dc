sources:
  web: {path: ../data/web}
  odd: {path: data/odd.jsonl}
transforms:
  - decontaminate: {file: data/benchmark.jsonl, columns: [question], n: 3}
  - filter: {max_repeats: 3}
  - shuffle: 32
  - tokenize: {tokenizer: bytes, fim: {rate: 0.7, tokens: [1, 2, 3]}}
  - pack: 96
training: {num_steps: 60, global_batch_size: 8, lanes: 2}
experiments:
  - type: add-texts-from-file
    file: data/benchmark.jsonl
    template: "Q: {{ question }}"
    filter: {column: question, min_chars: 16}
    repetitions_key: times
    id_key: id
