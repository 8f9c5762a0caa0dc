"""A torchtitan data loader whose checkpoints resume at any data-parallel size."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import grain.python as grain
import torch
from torchtitan.components.data import DatasetBuildContext, TextCollator, TextSequence, TokenizedTrainingMicrobatch
from torchtitan.components.data.loader import BaseDataLoader

from streamdata.config import from_config
from streamdata.integrations.ranks import for_training
from streamdata.runtime.loading.trained_place import OptimizerSteps
from streamdata.stream import Stream
from streamdata.support.errors import ConfigError


class StreamDataLoader(BaseDataLoader):  # type: ignore[misc]
    """torchtitan's data loader on a stream. The stream's tokenizer is used, not the job's.

    torchtitan builds it from its `Config`, which takes `stream`, `loader_options` and `repeat`.

        config.dataloader = StreamDataLoader.Config(stream="run.yaml", loader_options={"num_workers": 4})
    """

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):  # type: ignore[misc]
        stream: Stream | str
        """A stream of rows, or the path of its config."""
        loader_options: dict[str, Any] = field(default_factory=dict)
        """For `Stream.loader`, such as `num_workers` and `audit`."""
        repeat: bool = True
        """Whether a stream without `steps` or `epochs` goes on to its next epoch. The validator sets this."""

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        tokenizer: Any,
        max_context_length: int,
        num_tokens_per_microbatch: int,
        **_: Any,
    ) -> None:
        given = config.stream if isinstance(config.stream, Stream) else from_config(config.stream)
        length = given._run.require_rows("torchtitan").length
        if length > max_context_length or num_tokens_per_microbatch % length:
            raise ConfigError(
                f"The stream's rows have {length} tokens. Set training.max_context_length (now {max_context_length}) "
                f"to {length}, and num_tokens_per_microbatch_per_dp_rank (now {num_tokens_per_microbatch}) to a "
                "multiple of it."
            )
        self._stream = for_training(given, dp_rank, dp_world_size)
        self._repeats = config.repeat and given._run.length is None
        options: Any = config.loader_options | {"shift": True, "source_ids": True}
        self.loader = self._stream._unprepared_loader(num_tokens_per_microbatch // length, **options)
        self.loader.follow(OptimizerSteps())  # torchtitan tells a loader of neither its optimizers nor its steps
        self.max_num_documents = config.max_num_documents
        context = DatasetBuildContext(
            tokenizer=tokenizer,
            max_context_length=max_context_length,
            num_tokens_per_microbatch=num_tokens_per_microbatch,
            read_options=grain.ReadOptions(),
            max_num_documents=config.max_num_documents,
            num_mtp_layers=config.num_mtp_layers,
        )
        self._collate = TextCollator.Config().build(context=context)

    def __iter__(self) -> Iterator[TokenizedTrainingMicrobatch]:
        yield from map(self._microbatch, self.loader)
        while self._repeats and self.loader.step > 0:  # an empty stream ends
            self.loader.set_epoch(self.loader._position.epoch + 1)
            yield from map(self._microbatch, self.loader)

    def _microbatch(self, batch: dict[str, torch.Tensor]) -> TokenizedTrainingMicrobatch:
        """The rows end to end, with all their padding moved behind them, where torchtitan expects it."""
        ids, filled = batch["input_ids"], batch["source_ids"] >= 0
        positions = batch.get("position_ids", torch.arange(ids.shape[1]).expand_as(ids))[filled]
        if self.max_num_documents and (documents := int((positions == 0).sum())) > self.max_num_documents:
            raise ConfigError(
                f"A micro-batch holds {documents} documents, and the dataloader's "
                f"max_num_documents is {self.max_num_documents}. Raise it."
            )
        text = TextSequence(
            input_ids=ids[filled].numpy(), labels=batch["labels"][filled].numpy(), positions=positions.numpy()
        )
        return self._collate([text])

    def state_dict(self) -> dict[str, Any]:
        """Each lane has a key of its own, so a distributed checkpoint holds all, and gives each rank those it needs."""
        return self.loader.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.loader._restore(state_dict)

    def close(self) -> None:
        self.loader.close()
