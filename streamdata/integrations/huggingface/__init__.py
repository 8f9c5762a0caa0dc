"""transformers' Trainer and TRL's trainers on streams. `trainer` puts the other files together."""
