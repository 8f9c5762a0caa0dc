"""The chainable description of a stream. It does not import torch, so the command line starts quickly."""

import copy
import os
import posixpath
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, Self

from pydantic import Field

from streamdata.contamination import decontaminate
from streamdata.core.stage import Kind, Stage
from streamdata.insertion.experiments import Declared, InjectOptions
from streamdata.insertion.ledger import Ledger
from streamdata.runtime.lanes.sharding import Shard, check_tail, usual_tail
from streamdata.runtime.program import variants
from streamdata.runtime.program.compile import sources_in
from streamdata.runtime.program.length import Epochs, Steps, Tail
from streamdata.runtime.run import Run
from streamdata.runtime.states.read_use import MissingStateError, continuation_of
from streamdata.sources.items import locate_items
from streamdata.sources.location import Location
from streamdata.sources.options import SourceOptions
from streamdata.sources.source import Source
from streamdata.support.errors import ConfigError, did_you_mean
from streamdata.support.options import OptionError, Options
from streamdata.support.redaction import redact
from streamdata.tokenization.load import load_tokenizer, reading_with
from streamdata.transforms.mixing import multiply, shuffle, take
from streamdata.transforms.mixing.interleave import InterleaveOptions
from streamdata.transforms.mixing.mix import check_same_meaning, mix_of
from streamdata.transforms.records import filter, format, holdout
from streamdata.transforms.records import map as mapping
from streamdata.transforms.registry import ORDER_OF_STAGES
from streamdata.transforms.rows import pack
from streamdata.transforms.tokens import chat, preferences, tokenize, tool_calls


class SeedOptions(Options):
    seed: int


class EditionOptions(Options):
    edition: Literal[1, 2]


class ValidationOptions(Options):
    source: str | None = None
    limit: int | None = Field(None, ge=1, lt=2**64)


class Pipeline:
    """Each method returns a new description and leaves this one as it is."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._shard: Shard | None = None
        self._epoch = 0

    @property
    def _epoch_call(self) -> str:
        """The call that has chosen the epoch, for messages."""
        return "with_epoch"

    @classmethod
    def _from_source(cls, data: Any, options: Mapping[str, Any], label: str = "source") -> Self:
        given = options.get("tokenizer")
        checked = SourceOptions.checked("source", {key: value for key, value in options.items() if key != "tokenizer"})
        if given is not None and checked.format != "tokens":
            raise OptionError("source", [(("tokenizer",), "this is for format: tokens. For text, use tokenize.")])
        tokenizer = None if given is None else load_tokenizer(given)
        return cls(Run(Source(Location(data, reading_with(checked, tokenizer)), tokenizer, label)))

    @classmethod
    def _from_inputs(cls, inputs: Mapping[str, "Pipeline"], options: Mapping[str, Any]) -> Self:
        checked = InterleaveOptions.checked("interleave", options)
        if not isinstance(inputs, Mapping) or not inputs or not all(isinstance(name, str) for name in inputs):
            raise ConfigError('interleave takes a mapping from names to streams, such as {"web": web, "code": code}.')
        names = tuple(sorted(inputs))
        for name in names:
            if not isinstance(inputs[name], Pipeline):
                raise ConfigError(f"interleave: '{name}' is not a stream. Wrap it in streamdata.source().")
            inputs[name]._input("interleave", "records", "documents")
            if inputs[name]._run.experiments or inputs[name]._epoch:
                call = inputs[name]._epoch_call if inputs[name]._epoch else "inject"
                raise ConfigError(f"interleave: '{name}' has {call}. Put that on the mix. {ORDER_OF_STAGES}")
        stages = tuple(inputs[name]._run.root for name in names)
        if len({stage.kind for stage in stages}) > 1:
            raise ConfigError("interleave: some inputs are tokenized and some are not. Tokenize all, or the mix.")
        mix = mix_of(names, stages, checked)
        check_same_meaning(mix)
        seeds = {inputs[name]._run.given_seed for name in names} - {None}
        if len(seeds) > 1:
            raise ConfigError("interleave: the inputs have different seeds. A stream has one: set it on the mix.")
        editions = {inputs[name]._run.given_edition for name in names} - {None}
        if len(editions) > 1:
            raise ConfigError("interleave: the inputs have different editions. A stream has one: set it on the mix.")
        made_from = tuple(rules for name in names for rules in inputs[name]._run.rules_resumed)
        seed, edition = next(iter(seeds), None), next(iter(editions), None)
        return cls(Run(mix, seed, given_edition=edition, rules_resumed=(*made_from, [])))

    filter = filter.filter
    flat_map = mapping.flat_map
    map = mapping.map
    format = format.format
    decontaminate = decontaminate.decontaminate
    holdout = holdout.holdout
    sample = take.sample
    take = take.take
    multiply = multiply.multiply
    shuffle = shuffle.shuffle
    tokenize = tokenize.tokenize
    chat = chat.chat
    preferences = preferences.preferences
    tool_calls = tool_calls.tool_calls
    pad = pack.pad
    pack = pack.pack

    def inject(self, *experiments: Any, seed: int | None = None) -> Self:
        """Overwrite tokens at global positions. Each experiment is a mapping with at least `type` and `file`.

        `seed` is for the experiments that have none of their own.

            rows.inject({"type": "add-texts-from-file", "file": "probes.jsonl", "repetitions": 4})
        """
        if self._shard is not None or self._run.root.kind == "records":
            raise ConfigError(f"inject goes after tokenize or chat, and before shard. {ORDER_OF_STAGES}")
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

    def steps(
        self,
        num_steps: int | None = None,
        *,
        num_tokens: float | None = None,
        global_batch_size: int | Mapping[int, int],
        lanes: int = 8,
        step_offset: int = 0,
        skip: Mapping[int, int] | None = None,
        bookmarks: str | os.PathLike[str] | None = None,
    ) -> Self:
        """Exactly `num_steps` steps, starting over on the data as needed. To have each record once, use `epochs`.

        `num_tokens` gives instead the fewest steps whose rows hold that many tokens, padding included.
        `global_batch_size` is the rows in a step, or maps steps to the size from there on. `lanes` is part of the row
        order. `step_offset` numbers the first step, and skips no data. `skip={step: count}` throws away the rows of
        `count` steps there. `bookmarks` is a folder in which places are kept for `seek`.

            rows.steps(num_tokens=300e9, global_batch_size=512)
        """
        length = Steps.from_call("steps", locals())
        if num_tokens is not None and self._run.root.kind != "rows":
            raise OptionError("steps", [(("num_tokens",), "only rows have a known size. Add pack, or give num_steps.")])
        return self._ending("steps", length)

    def epochs(
        self,
        n: float,
        *,
        global_batch_size: int | Mapping[int, int],
        lanes: int = 8,
        tail: Tail | None = None,
        bookmarks: str | os.PathLike[str] | None = None,
        step_offset: int = 0,
    ) -> Self:
        """`n` epochs of whole steps, each of which holds every record exactly once.

        The rows are counted when the length is first needed, and the count is kept in the folder `bookmarks`.
        `tail` evens out an epoch's last step: `"repeat"` its first rows, `"pad"` with blank ones, or `"drop"` it.
        The default is to repeat, and for a validation stream to pad. The other arguments are as for `steps`.

            rows.epochs(3, global_batch_size=64)
        """
        if self._epoch:
            raise ConfigError(
                f"epochs numbers the epochs itself. Remove {self._epoch_call}; for other orders, set a seed."
            )
        values: dict[str, Any] = {"global_batch_size": global_batch_size, "lanes": lanes, "step_offset": step_offset}
        tail = "pad" if tail is None and usual_tail(self._run) == "pad" else tail
        values |= {"epochs": n, "bookmarks": bookmarks} | ({"tail": tail} if tail else {})
        return self._ending("epochs", Epochs.checked("epochs", values))

    def _ending(self, name: str, length: Steps | Epochs) -> Self:
        self._input(name, "records", "documents", "rows")
        check_tail(self._run, getattr(length, "tail", "repeat"))
        return self._with(length=length)

    def continue_from(self, state: Any) -> Self:
        """Go on where another run stopped, on just the records that it had not delivered, and then on whole passes.

        What was used is known by file, so the sources, the mix, the transforms and the layout may all differ. Steps,
        token positions and insertions go on from the state's. Call it after `steps` or `epochs`.

        Args:
            state: A `gather_state()`, a list of every rank's `state_dict()`, or the path of either as JSON or of a
                checkpoint of `sd.Trainer`.

        Example:
            second_stage.steps(2000, global_batch_size=512).continue_from("stage1/state.json")
        """
        if (length := self._run.length) is None or self._run.continued or self._run.unread:
            raise ConfigError("continue_from goes once after steps or epochs. Add one of those before it.")
        try:
            continued = continuation_of(state, self._run)
        except MissingStateError as error:
            return self._with(unread=error)
        first_step = length.step_offset if continued.step is None else continued.step
        changed = self._with(continued=continued, length=length.model_copy(update={"step_offset": first_step}))
        for rules in changed._run.rules_resumed:
            rules[:] = [changed._run.edition.holdout] if continued.inherited.holdout else rules
        # A run of an older release may have continued such a state all the same, and is about to be resumed.
        if not continued.old_format and changed._run.obstacle:
            raise changed._run.obstacle
        return changed

    def with_edition(self, edition: int) -> Self:
        """The edition of the row order. The default is 2, or that of a state that is loaded.

        `stream.with_edition(1)` gives the rows that versions 1.0.0 and 1.1.0 gave.
        """
        return self._with(given_edition=EditionOptions.checked("with_edition", {"edition": edition}).edition)

    def with_seed(self, seed: int) -> Self:
        """The seed of every random choice in the stream. The default is 42.

        stream.with_seed(7)
        """
        return self._with(given_seed=SeedOptions.checked("with_seed", {"seed": seed}).seed)

    def validation(self, source: str | None = None, *, limit: int | None = None) -> Self:
        """The finite stream of the records that `holdout` withholds, without `multiply`, `inject` or a length.

        `source` names the one source to take them from, and `limit` keeps only so many first records.

            valid = train.validation("web", limit=1000)
        """
        options = ValidationOptions.checked("validation", {"source": source, "limit": limit})
        labels = [one.label for one in sources_in(self._run.root)]
        if options.source is not None and options.source not in labels:
            raise ConfigError(f"validation: there is no source '{source}'. {did_you_mean(options.source, labels)}")
        if (root := variants.withheld(self._run.root, [options.source in {None, label} for label in labels])) is None:
            whose = "the stream" if source is None else f"'{source}'"
            raise ConfigError(f"validation: {whose} withholds nothing. Add holdout(fraction) before tokenizing.")
        run, root = self._run, variants.capped(root, options.limit) if options.limit else root
        rule = run.edition.holdout if run.continued else None
        return type(self)(
            Run(root, run.given_seed, given_edition=run.given_edition, holdout_rule=rule, judges=run.rules_resumed[-1])
        )

    def ledger(self) -> Ledger:
        """Where every insertion goes. It is worked out from the config, and reads none of the corpus.

        for insertion in stream.ledger(): print(insertion["position"])
        """
        return Ledger(self._run.plan)

    def __repr__(self) -> str:
        run, calls = self._run, []
        if run.experiments:
            calls.append(f"inject({', '.join(repr(experiment.name) for experiment in run.experiments)})")
        for options in (one for one in (run.length, self._shard) if one):
            given = (f"{key}={value!r}" for key, value in options if value not in (None, {}))
            calls.append(f"{type(options).__name__.lower()}({', '.join(given)})")
        calls += ["continue_from(...)"] * bool(run.continued or run.unread)
        calls += [f"with_edition({run.given_edition})"] * (run.given_edition is not None)
        calls += [f"with_seed({run.seed})"] * (run.given_seed is not None)
        calls += [f"with_epoch({self._epoch})"] * bool(self._epoch)
        return redact("\n.".join([_spelled(run.tree), *calls]))

    def _with(self, **changes: Any) -> Self:
        changed = copy.copy(self)
        changed._run = replace(self._run, rules_resumed=(*self._run.rules_resumed, []), **changes)
        return changed

    def _input(self, name: str, *kinds: Kind) -> Stage:
        """The last stage, if `name` may follow it."""
        root = self._run.root
        if self._shard is not None or self._run.length is not None:
            raise ConfigError(
                f"{name} cannot follow {type(self._shard or self._run.length).__name__.lower()}. {ORDER_OF_STAGES}"
            )
        if root.kind not in kinds:
            last = {"records": "records that are not tokenized", "documents": "tokenizing", "rows": root.name}
            raise ConfigError(f"{name} cannot follow {last[root.kind]}. {ORDER_OF_STAGES}")
        return root


def _unused_name(file: str, taken: set[str]) -> str:
    stem = posixpath.basename(file.partition("?")[0].rstrip("/")).partition(".")[0] or "experiment"
    return next(name for name in (stem, *(f"{stem}-{n}" for n in range(2, len(taken) + 3))) if name not in taken)


def _spelled(stage: Stage) -> str:
    if stage.name == "interleave":
        inputs = (f"{name}: {_spelled(inner)}".replace("\n", "\n    ") for name, inner in stage.inputs.items())
        return "\n  ".join([f"{stage.summary()} of", *inputs])
    return "\n.".join(call for call in (*map(_spelled, stage.inputs.values()), stage.summary()) if call)
