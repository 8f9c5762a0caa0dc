# A small run on the bundled corpus. It needs no network: `bytes` is built in.
edition: 2
sources:
  manuals:
    path: ../examples/data/demo/manuals
    transforms:
      - filter: {min_chars: 40}
  dictionary:
    path: ../examples/data/demo/dictionary
transforms:
  - shuffle: {buffer: 100}
  - tokenize: bytes
  - pack: 160
training: {num_steps: 20, global_batch_size: 4, lanes: 2}
experiments:
  - name: probes
    type: add-texts-from-file
    file: ../examples/data/demo/probes.jsonl
    repetitions: 8
    placement: boundary
  - name: pinned
    type: add-texts-from-file
    file: ../examples/data/demo/pinned.jsonl
    mode: explicit
