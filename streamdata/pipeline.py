"""The chainable description of a stream. It does not import torch, so the command line starts quickly."""

import copy
import os
import posixpath
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Self

from streamdata.core.chunks import Record
from streamdata.core.errors import ConfigError
from streamdata.core.options import OptionError, Options
from streamdata.core.stage import Kind, Stage
from streamdata.insertion.contents import Declared
from streamdata.insertion.experiments import InjectOptions
from streamdata.insertion.ledger import Ledger
from streamdata.runtime import rewriting
from streamdata.runtime.run import Run, Steps
from streamdata.runtime.sharding import Shard
from streamdata.sources.formats.base import Reading
from streamdata.sources.items import locate_items
from streamdata.sources.location import Location
from streamdata.sources.options import SourceOptions
from streamdata.sources.source import Source
from streamdata.tokenization.load import load_tokenizer
from streamdata.transforms.chat import Chat, ChatOptions
from streamdata.transforms.filter import Filter, FilterOptions, Terms
from streamdata.transforms.fit import Fit, Overflow
from streamdata.transforms.format import Format, FormatOptions
from streamdata.transforms.functions import FlatMap, FunctionOptions, Keep, Map
from streamdata.transforms.holdout import Holdout, HoldoutOptions
from streamdata.transforms.interleave import Interleave, InterleaveOptions
from streamdata.transforms.mixes import check_same_meaning, mix_of
from streamdata.transforms.multiply import Multiply, MultiplyOptions
from streamdata.transforms.pack import BestFit, Pack, PackOptions, Pad, PadOptions
from streamdata.transforms.shuffle import Shuffle, ShuffleOptions
from streamdata.transforms.take import Sample, Take, TakeOptions
from streamdata.transforms.tokenize import Tokenize, TokenizeOptions, separator_ids
from streamdata.transforms.tool_calls import ToolCalls, ToolCallsOptions

_ORDER = (
    "The order is: record stages (filter, map, flat_map, format, holdout); tokenize or chat; pack or pad; steps; "
    "shard. shuffle, interleave, take, sample and multiply may come before or after tokenizing."
)


class SeedOptions(Options):
    seed: int


class Pipeline:
    """Each method returns a new description and leaves this one as it is."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._shard: Shard | None = None
        self._epoch = 0

    @classmethod
    def _from_source(cls, data: Any, options: dict[str, Any], label: str = "source") -> Self:
        given = options.pop("tokenizer", None)
        checked = SourceOptions.checked("source", options)
        if given is not None and checked.format != "tokens":
            raise OptionError("source", [(("tokenizer",), "this is for format: tokens. For text, use tokenize.")])
        tokenizer = None if given is None else load_tokenizer(given)
        reading = Reading(checked, tokenizer.eos_id, tokenizer.vocab_size) if tokenizer else Reading(checked)
        return cls(Run(Source(Location(data, reading), tokenizer, label)))

    @classmethod
    def _from_inputs(cls, inputs: Mapping[str, "Pipeline"], options: dict[str, Any]) -> Self:
        checked = InterleaveOptions.checked("interleave", options)
        if not isinstance(inputs, Mapping) or not inputs or not all(isinstance(name, str) for name in inputs):
            raise ConfigError('interleave takes a mapping from names to streams, such as {"web": web, "code": code}.')
        names = tuple(sorted(inputs))
        for name in names:
            if not isinstance(inputs[name], Pipeline):
                raise ConfigError(f"interleave: '{name}' is not a stream. Wrap it in streamdata.source().")
            inputs[name]._input("interleave", "records", "documents")
            if inputs[name]._run.experiments or inputs[name]._epoch:
                raise ConfigError(f"interleave: '{name}' has inject or with_epoch. Put those on the mix. {_ORDER}")
        stages = tuple(inputs[name]._run.root for name in names)
        if len({stage.kind for stage in stages}) > 1:
            raise ConfigError("interleave: some inputs are tokenized and some are not. Tokenize all, or the mix.")
        mix = mix_of(names, stages, checked)
        check_same_meaning(mix)
        seeds = {inputs[name]._run.given_seed for name in names} - {None}
        if len(seeds) > 1:
            raise ConfigError("interleave: the inputs have different seeds. A stream has one: set it on the mix.")
        return cls(Run(mix, next(iter(seeds), None)))

    def filter(self, fn: Callable[[Record], Any] | str | None = None, **rules: Any) -> Self:
        """Keep the records for which the pure function `fn` is true, and that pass every rule.

        Rules look at `column` (default `text`): `min_chars`, `max_chars`; `script` with `min_script_ratio` or
        `max_script_ratio`; `regex`, `not_regex`; `terms`, `terms_file`; `translation_pair`. Or they compare a `field`:
        `eq`, `ne`, `gt`, `ge`, `lt`, `le`, `is_in`, `not_in`. Each rule counts its own drops.
        """
        stage, options = self._input("filter", "records"), FilterOptions.checked("filter", {"fn": fn, **rules})
        if options.has_rules:
            stage = Filter(stage, options, Terms(options) if options.terms or options.terms_file else None)
        return self._with(root=stage if options.fn is None else Keep(stage, options.fn))

    def map(self, fn: Callable[[Record], Any] | str) -> Self:
        """Replace each record by what the pure function returns."""
        return self._with(root=Map(self._input("map", "records"), FunctionOptions.checked("map", {"fn": fn}).fn))

    def flat_map(self, fn: Callable[[Record], Any] | str) -> Self:
        """Replace each record by the records that the pure function returns or yields."""
        options = FunctionOptions.checked("flat_map", {"fn": fn})
        return self._with(root=FlatMap(self._input("flat_map", "records"), options.fn))

    def format(self, template: str | None = None, **forms: Any) -> Self:
        """Write `text` from a Jinja template, or `messages=` from a list of `role` and `content` templates.

        `one_of=` lists such alternatives, each with a `weight`; one is drawn for each record, anew on each pass.
        `column=` writes to another column.
        """
        options = FormatOptions.checked("format", {"template": template, **forms})
        return self._with(root=Format(self._input("format", "records"), options))

    def holdout(self, fraction: float, **options: Any) -> Self:
        """Withhold this share of the records, by a hash of their content or of `column=`. See `validation`."""
        stage = self._input("holdout", "records")
        if any(isinstance(earlier, Holdout) for earlier in stage.walk()):
            raise ConfigError("holdout: these records already have one. Use one on each source, or one on the mix.")
        return self._with(root=Holdout(stage, HoldoutOptions.checked("holdout", {"fraction": fraction, **options})))

    def take(self, n: int) -> Self:
        """The first `n`, the same in every epoch."""
        stage = self._input("take", "records", "documents")
        return self._with(root=Take(stage, TakeOptions.checked("take", {"n": n}).n))

    def sample(self, n: int) -> Self:
        """`n` from units of the files visited in seeded order (a cluster sample), the same in every epoch."""
        stage = self._input("sample", "records", "documents")
        return self._with(root=Sample(stage, TakeOptions.checked("sample", {"n": n}).n))

    def multiply(self, k: float) -> Self:
        """`k` passes. 2.5 is two passes and a seeded half; 0.1 is a seeded tenth."""
        stage = self._input("multiply", "records", "documents")
        return self._with(root=Multiply(stage, MultiplyOptions.checked("multiply", {"k": k}).k))

    def shuffle(self, buffer: int = 10_000, **options: Any) -> Self:
        """Read many units of the files side by side in seeded order, and shuffle windows of `buffer` records."""
        checked = ShuffleOptions.checked("shuffle", {"buffer": buffer, **options})
        return self._with(root=Shuffle(self._input("shuffle", "records", "documents"), checked))

    def tokenize(self, tokenizer: Any, **options: Any) -> Self:
        """Turn `column=` into `input_ids`: the reference tokenizer's, then one `separator=` (EOS by default).

        Special-token strings in the text stay text unless `parse_special=True`.
        """
        stage = self._input("tokenize", "records")
        checked = TokenizeOptions.checked("tokenize", {"tokenizer": tokenizer, **options})
        loaded = load_tokenizer(tokenizer, accelerate=checked.accelerate)
        return self._with(root=Tokenize(stage, loaded, checked, separator_ids(loaded, checked.separator)))

    def chat(self, tokenizer: Any, **options: Any) -> Self:
        """Turn a conversation into `input_ids`, with `labels` on its answers (`labels="last"`: on the last one).

        `template=` is Jinja text, a file or `"gemma"`; the default is the tokenizer's own.
        """
        stage = self._input("chat", "records")
        checked = ChatOptions.checked("chat", {"tokenizer": tokenizer, **options})
        return self._with(root=Chat.of(stage, load_tokenizer(tokenizer, accelerate=checked.accelerate), checked))

    def tool_calls(self, tokenizer: Any, **options: Any) -> Self:
        """Turn `history` into `input_ids` and `role_ids`, with a `decision_label` and a `tool_name_label`.

        `tools=` fixes the tool ids: names or OpenAI-format tools (numbered in sorted order), a mapping from name to
        id, or a saved one. Beyond `max_seq_len=` the oldest tokens go, or the newest with `truncate="right"`.
        """
        stage = self._input("tool_calls", "records")
        checked = ToolCallsOptions.checked("tool_calls", {"tokenizer": tokenizer, **options})
        return self._with(root=ToolCalls.of(stage, load_tokenizer(tokenizer, accelerate=checked.accelerate), checked))

    def pack(self, length: int, **options: Any) -> Self:
        """Rows of `length` tokens, with `input_ids` and unshifted `labels`.

        `isolate=True` adds `position_ids` that restart at each document. `strategy="best_fit"` keeps documents whole.
        """
        stage, checked = self._to_rows("pack"), PackOptions.checked("pack", {"length": length, **options})
        if checked.strategy == "concat":
            return self._with(root=Pack(stage, checked))
        chats = any(isinstance(earlier, Chat) for earlier in stage.walk())
        if chats and not checked.overflow and any(isinstance(earlier, Tokenize) for earlier in stage.walk()):
            raise ConfigError("pack: this mix has text and chats. Say what becomes of long ones with overflow=.")
        usual: Overflow = "drop" if chats else "split"
        fit = Fit(stage, checked.length, checked.overflow or usual, bool(checked.overflow))
        if checked.overflow == usual:  # naming the default leaves saved states valid
            checked = checked.model_copy(update={"overflow": None})
        return self._with(root=BestFit(fit, checked))

    def pad(self, length: int, **options: Any) -> Self:
        """One document a row, with `attention_mask`. `overflow=` is `"drop"` (counted), `"truncate"` or `"error"`."""
        stage, checked = self._to_rows("pad"), PadOptions.checked("pad", {"length": length, **options})
        return self._with(root=Pad(Fit(stage, checked.length, checked.overflow, "overflow" in options), checked))

    def inject(self, *experiments: Any, seed: int | None = None) -> Self:
        """Overwrite tokens at global positions. Each experiment is a mapping with at least `type` and `file`."""
        if self._shard is not None or self._run.root.kind == "records":
            raise ConfigError(f"inject goes after tokenize or chat, and before shard. {_ORDER}")
        listed = experiments[0] if len(experiments) == 1 and isinstance(experiments[0], list) else list(experiments)
        options = InjectOptions.checked("inject", {"experiments": listed, "seed": seed})
        declared = list(self._run.experiments)
        for index, experiment in enumerate(options.experiments):
            taken = {earlier.name for earlier in declared}
            name = experiment.name or _unused_name(os.fspath(experiment.file), taken)
            if name in taken:
                message = f"duplicate name: two experiments are called '{name}'. Rename one."
                raise OptionError("inject", [(("experiments", index, "name"), message)])
            reading = experiment.model_dump(include={"format", "encoding", "storage_options"})
            location = locate_items(experiment.file, **reading)
            try:
                _ = location.catalog
            except ConfigError:
                raise
            except Exception as error:
                raise OptionError("inject", [(("experiments", index, "file"), str(error))]) from None
            seeded = experiment if experiment.seed is not None else experiment.model_copy(update={"seed": options.seed})
            declared.append(Declared(name, seeded, location))
        return self._with(experiments=tuple(declared))

    def steps(self, num_steps: int, *, global_batch_size: int, lanes: int = 8, step_offset: int = 0) -> Self:
        """Exactly `num_steps * global_batch_size` rows, joining epochs as needed.

        `lanes` is part of the row order; a world size that divides it does no work twice. `step_offset` numbers the
        first step, for a continued checkpoint, and skips no data.
        """
        self._input("steps", "records", "documents", "rows")
        values = {"global_batch_size": global_batch_size, "lanes": lanes, "step_offset": step_offset}
        return self._with(steps=Steps.checked("steps", {"num_steps": num_steps, **values}))

    def with_seed(self, seed: int) -> Self:
        """The seed of every random choice in the stream. The default is 42."""
        return self._with(given_seed=SeedOptions.checked("with_seed", {"seed": seed}).seed)

    def validation(self) -> Self:
        """The finite stream of the records that `holdout` withholds, without `multiply`, `inject` or `steps`."""
        if (root := rewriting.withheld(self._run.root)) is None:
            raise ConfigError("validation: the stream withholds nothing. Add holdout(fraction) before tokenizing.")
        return type(self)(Run(root, self._run.given_seed))

    def ledger(self) -> Ledger:
        """Where every insertion goes. It is worked out from the config, and reads none of the corpus."""
        return Ledger(self._run.plan)

    def __repr__(self) -> str:
        run, calls = self._run, []
        if run.experiments:
            calls.append(f"inject({', '.join(repr(experiment.name) for experiment in run.experiments)})")
        for name, options in (("steps", run.steps), ("shard", self._shard)):
            if options is not None:
                calls.append(f"{name}({', '.join(f'{key}={value!r}' for key, value in options)})")
        calls += [f"with_seed({run.seed})"] * (run.given_seed is not None)
        calls += [f"with_epoch({self._epoch})"] * bool(self._epoch)
        return "\n.".join([_spelled(run.root), *calls])

    def _with(self, **changes: Any) -> Self:
        changed = copy.copy(self)
        changed._run = replace(self._run, **changes)
        return changed

    def _input(self, name: str, *kinds: Kind) -> Stage:
        """The last stage, if `name` may follow it."""
        root = self._run.root
        if self._shard is not None or self._run.steps is not None:
            raise ConfigError(f"{name} cannot follow {'steps' if self._shard is None else 'shard'}. {_ORDER}")
        if root.kind not in kinds:
            last = {"records": "records that are not tokenized", "documents": "tokenizing", "rows": root.name}
            raise ConfigError(f"{name} cannot follow {last[root.kind]}. {_ORDER}")
        return root

    def _to_rows(self, name: str) -> Stage:
        stage = self._input(name, "documents")
        if any(isinstance(earlier, ToolCalls) for earlier in stage.walk()):
            raise ConfigError(f"{name} cannot follow tool_calls, whose loader() pads each batch itself. Remove it.")
        return stage


def _unused_name(file: str, taken: set[str]) -> str:
    stem = posixpath.basename(file.partition("?")[0].rstrip("/")).partition(".")[0] or "experiment"
    return next(name for name in (stem, *(f"{stem}-{n}" for n in range(2, len(taken) + 3))) if name not in taken)


def _spelled(stage: Stage) -> str:
    if isinstance(stage, Interleave):
        inputs = (f"{n}: {_spelled(s)}".replace("\n", "\n  ") for n, s in zip(stage.names, stage.inputs, strict=True))
        return "\n  ".join([f"{stage.summary()} of", *(text.replace("\n", "\n  ") for text in inputs)])
    if isinstance(stage, Fit):
        return _spelled(stage.input)
    return "\n.".join([*map(_spelled, stage.inputs), stage.summary()])
