"""Run under torchrun by the tests: torchtitan's trainer on a config, up to a step."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[3]))

from tests.integrations.titan import train

config, folder, audit, rows, steps = sys.argv[1:]
train(config, folder, rows=int(rows), rows_per_step=12, steps=int(steps), audit=audit)
