include: sources.yaml
mix: {weights: {web: 2, large: 1}, by: tokens}
training: {num_steps: 40, global_batch_size: 8, lanes: 5, continue_from: after_steps.state.json}
