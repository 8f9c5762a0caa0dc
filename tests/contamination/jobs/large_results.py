"""Two ranks share tasks whose results are larger than one value of torchrun's store, as a lane's matches can be."""

from streamdata.support.task_pool import spread

results = spread("large", lambda task, report, stopped: bytes([task]) * 9_000_000, [1, 2], lambda *_: None)
assert results == [b"\1" * 9_000_000, b"\2" * 9_000_000]
