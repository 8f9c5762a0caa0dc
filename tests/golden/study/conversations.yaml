sources:
  chats: {path: ../data/chats.jsonl}
transforms: [chat: ../data/tokenizer, pad: {length: 96, overflow: truncate}]
training: {num_steps: 6, global_batch_size: 8, lanes: 2}
experiments:
  - name: at-row-starts
    type: add-conversations-from-file
    file: data/benchmark.jsonl
    messages: [{role: user, content: "{{ question }}"}, {role: assistant, content: "{{ id }}"}]
    repetitions: 14
  - name: between
    type: add-conversations-from-file
    file: data/benchmark.jsonl
    messages: [{role: user, content: "{{ id }}"}, {role: assistant, content: "{{ times }}"}]
    placement: boundary
    add_eos: true
