"""`Stream`: a description that torch can iterate."""

import copy
from collections.abc import Iterator, Mapping
from multiprocessing.context import get_spawning_popen
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack

import torch.distributed as dist
from torch import is_tensor
from torch.utils.data import IterableDataset, get_worker_info

from streamdata.pipeline import Pipeline
from streamdata.runtime.lanes.sharding import Shard, check_shard, usual_tail
from streamdata.runtime.loading.accelerate_support import Caller, present_caller
from streamdata.runtime.loading.epoch_number import SharedEpoch
from streamdata.runtime.loading.isolation import ISOLATING_FIELDS
from streamdata.runtime.loading.iteration import StreamIterator, iterate
from streamdata.runtime.loading.loader import Loader, checked_epoch
from streamdata.runtime.loading.options import LoaderKeywords, LoaderOptions
from streamdata.runtime.program.length import Epochs, Tail
from streamdata.sources.options import ReadingKeywords
from streamdata.support.errors import ConfigError
from streamdata.support.log import launched_as
from streamdata.transforms.mixing.interleave import InterleaveOptions

if TYPE_CHECKING:
    import datasets


class Stream(Pipeline, IterableDataset[dict[str, Any]]):
    """A picklable description of data, which only `set_epoch` changes. See `source`, `interleave` and `from_config`."""

    _group: Any = None
    _sent_by: Caller | None = None
    _is_evaluated_on = False  # by a trainer, again and again

    @property
    def _epoch(self) -> int:
        return self._shared_epoch.number

    @_epoch.setter
    def _epoch(self, epoch: int) -> None:
        self._shared_epoch = SharedEpoch(epoch)

    @property
    def _epoch_call(self) -> str:
        return "set_epoch" if self._shared_epoch.since_first else "with_epoch"

    def shard(
        self, rank: int | None = None, world_size: int | None = None, *, group: Any = None, tail: Tail | None = None
    ) -> Self:
        """One rank's part of the stream: every `world_size`-th row from the `rank`-th on. `loader` does this by itself.

        Args:
            rank: This process's, from 0. Give it with `world_size`, or give neither: they then come from `group`,
                torch.distributed or torchrun's environment.
            world_size: How many ranks share the rows.
            group: The data-parallel process group, where that is not the whole job.
            tail: How to even out the last round of a stream without a length: `"repeat"` its first rows, `"pad"` with
                blank ones, or `"drop"` it. The default is to repeat, except that a validation stream never does.

        Example:
            data_loader = DataLoader(stream.shard(), batch_size=8)
        """
        if self._shard is not None:
            raise ConfigError("The stream is already sharded, and sharding it twice would lose rows. Remove one shard.")
        if (rank is None) != (world_size is None):
            raise ConfigError("shard: give both rank and world_size, or neither to ask torch.distributed.")
        if rank is None:
            rank, world_size = launched_as() if group is None else (dist.get_rank(group), dist.get_world_size(group))
        sharded = copy.copy(self)
        sharded._shard = Shard.checked(
            "shard", {"rank": rank, "world_size": world_size, "tail": tail or usual_tail(self._run)}
        )
        sharded._group = group
        check_shard(self._run, sharded._shard)
        return sharded

    def with_epoch(self, epoch: int) -> Self:
        """A new stream of the same records, in the order of another epoch.

        Args:
            epoch: Its number, from 0. A stream that ends with `epochs` goes through them by itself, and takes only 0.

        Example:
            second_pass = list(records.shuffle().with_epoch(1))
        """
        if epoch and isinstance(self._run.length, Epochs):
            raise ConfigError("with_epoch: epochs goes through the epochs by itself. For other orders, set a seed.")
        changed = copy.copy(self)
        changed._epoch = checked_epoch(epoch)
        return changed

    def set_epoch(self, epoch: int) -> None:
        """Give the next loop over this stream, or over a loader or DataLoader of it, the order of an epoch.

        It reaches persistent workers too.

        Args:
            epoch: Its number, from 0. After `with_epoch(n)` it counts from `n`.

        Example:
            for epoch in range(3):
                stream.set_epoch(epoch)
                for batch in data_loader: ...
        """
        epoch, has_epochs = checked_epoch(epoch, "set_epoch"), isinstance(self._run.length, Epochs)
        if (has_epochs or self._run.validates) and present_caller().accelerate:
            return  # it numbers the loops over every data set
        if has_epochs and epoch:
            raise ConfigError(f"set_epoch({epoch}): under epochs, one loop goes through all of them. Remove the call.")
        if not has_epochs:
            self._shared_epoch.set(epoch)

    def loader(self, batch_size: int = 1, *, group: Any = None, **options: Unpack[LoaderKeywords]) -> Loader:
        """This rank's batches, prefetched and resumable. It shards the stream unless that is done.

        Args:
            batch_size: Rows in a batch of this rank. Times the world size, it must divide the global batch size.
            group: The data-parallel process group, where that is not the whole job.
            num_workers: Processes that each run some of the rank's lanes. The default, 0, runs them on threads.
            prefetch_factor: How many blocks of rows each worker keeps ready. The default is 2.
            relay: Run each lane once in the whole job, and send its rows to the ranks that need them.
            shift: Make each label that of the next token, for a loss that does not shift the labels itself.
            source_ids: Add each token's source to the batch, as an index into `Loader.source_names`.
            padding_free: Lay the rows end to end, as FlashAttention takes them.
            audit: A folder for a log of the rows that were handed out.
            collate_fn, drop_last, pin_memory, multiprocessing_context: As in torch's DataLoader.

        Example:
            for batch in rows.steps(1000, global_batch_size=64).loader(8, num_workers=4):
                loss = model(**batch).loss
        """
        loader = self._unprepared_loader(batch_size, group=group, **options)
        loader._run.prepare_unless_resumed()
        return loader

    def _unprepared_loader(self, batch_size: int, *, group: Any = None, **options: Unpack[LoaderKeywords]) -> Loader:
        """For a framework that may load a state next, which would make a count of the data now a wasted one."""
        checked = LoaderOptions.checked("loader", {"batch_size": batch_size, **options})
        stream = self.shard(group=group) if self._shard is None else self
        shard, group = stream._shard or Shard(), group or stream._group
        return Loader(stream._run, shard, self._shared_epoch, checked, group, evaluates=self._is_evaluated_on)

    def to_hf(self) -> "datasets.IterableDataset":
        """A `datasets.IterableDataset` of the same records or rows, for code that needs one. Tensors become lists.

        Example:
            trainer = trl.GRPOTrainer(model, reward, train_dataset=prompts.to_hf())
        """
        import datasets
        from datasets.iterable_dataset import ExamplesIterable

        # `from_generator` would pickle and hash the whole stream, tokenizer included, only to name a cache.
        return datasets.IterableDataset(ExamplesIterable(_numbered_examples, {"stream": self}))

    def __iter__(self) -> StreamIterator:
        caller = self._sent_by if get_worker_info() else None
        return iterate(self._run, self._shard, self._epoch, caller or present_caller())

    def __len__(self) -> int:
        if (rows := self._run.timeline.rows) is None:
            raise TypeError("A stream without steps or epochs has no known length.")
        return rows // (self._shard or Shard()).world_size

    def __bool__(self) -> bool:
        return True

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__, _shared_epoch=copy.copy(self._shared_epoch))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return copy.copy(self)

    def __getstate__(self) -> dict[str, Any]:
        # A process group cannot be pickled, and a spawned worker cannot see who started it.
        return {**self.__dict__, "_group": None, "_sent_by": present_caller() if get_spawning_popen() else None}


def _numbered_examples(stream: Stream) -> Iterator[tuple[int, dict[str, Any]]]:
    tensors = stream._run.root.kind != "records"
    for number, item in enumerate(StreamIterator(stream._run, stream._shard or Shard(), stream._epoch)):
        fields = (name for name in item if name not in ISOLATING_FIELDS)
        yield number, {name: _plain(item[name]) for name in fields} if tensors else item


def _plain(value: Any) -> Any:
    return value.tolist() if is_tensor(value) else value


def source(data: Any, *, tokenizer: Any = None, **options: Unpack[ReadingKeywords]) -> Stream:
    """A stream of records. Files are listed now, and none is read until the stream is iterated.

    Args:
        data: A path, pattern, folder or URL, or a list of those; `hf://datasets/ORG/NAME`; a `datasets` object;
            dicts in anything with `__len__` and `__getitem__`; or a function that yields the dicts of a shard.
        format, encoding, records, sample_by: How files are read. The format is found if it is left out, and
            `records` is a dotted path into nested JSON.
        columns, filters: The columns to keep, and the Parquet rows and partitions.
        attach: For each name, a folder whose files hold a row for each record. It becomes a column of that name.
        reader: A function that yields the records of a binary file, which is fetched and unpacked for it.
        shards: What the function `data` is called with, one at a time. They are read side by side.
        version: Any text that you change when your function or object comes to give other records.
        config, split, revision: The part of a folder or a Hub data set.
        storage_options, token: Endpoints and credentials.
        on_error, max_errors: `"skip"` counts bad records and goes on, up to that many in a lane.
        tokenizer, dtype, separator: For stored ids, with `format="tokens"`.

    Your own code must give the same records in the same order each time that it is read.

    Example:
        web = sd.source("s3://corpus/documents", attach={"quality": "s3://corpus/attributes/quality"})

        def sums(shard):
            for n in range(1000):
                yield {"text": f"{shard} + {n} = {shard + n}"}

        arithmetic = sd.source(sums, shards=range(8), version="1")
    """
    stream = Stream._from_source(data, {**options, "tokenizer": tokenizer})
    stream._run.prepare()
    return stream


@InterleaveOptions.refusing_unknown
def interleave(
    inputs: Mapping[str, Stream],
    *,
    weights: Mapping[str, float | Mapping[int, float]] | None = None,
    by: Literal["tokens", "documents"] | None = None,
    until: Literal["first_exhausted", "all_exhausted"] | None = None,
    max_passes: float | Mapping[str, float] | None = None,
    ramp: bool = False,
) -> Stream:
    """Mix named streams: every record once, each input spread evenly over the whole.

    With `weights` the shares are fixed instead, as shares of what `by` names. A weight may be a schedule from step to
    weight, which `ramp` follows in straight lines. Under `steps` each input starts over as needed, up to `max_passes`
    times; otherwise `until` says which input ends the mix.

        sd.interleave({"web": web, "math": math}, weights={"web": 3, "math": 1}, by="tokens", max_passes={"math": 4})
    """
    return Stream._from_inputs(
        inputs, {"weights": weights, "by": by, "until": until, "max_passes": max_passes, "ramp": ramp}
    )
