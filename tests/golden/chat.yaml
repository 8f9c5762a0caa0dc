sources:
  chats: {path: data/chats.jsonl}
transforms: [shuffle, chat: data/tokenizer, pack: {length: 200, strategy: best_fit, isolate: true}]
training: {num_steps: 8, global_batch_size: 8, lanes: 2}
