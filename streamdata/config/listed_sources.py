"""A config's sources, with their files and shares, as far as those are known before any tokenizer is loaded."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from streamdata.config import layers
from streamdata.config.build import _Builder, _known_keys, _placed, build
from streamdata.config.nodes import Node
from streamdata.config.schema import ConfigFile
from streamdata.pipeline import Pipeline
from streamdata.runtime.program.compile import sources_in
from streamdata.runtime.run import Run
from streamdata.sources.catalog import Catalog, FileCatalog
from streamdata.support.options import KeyPath
from streamdata.transforms.mixing.interleave import InterleaveOptions

_NEED_A_TOKENIZER = {"tokenizer", "separator", "prefix"}  # of token shards; they have no say in the listing


class _Shares(NamedTuple):
    """Of the sources below one entry of a config."""

    nbytes: float
    by_source: dict[KeyPath, dict[int, float]]  # from each step that a schedule names


class ListedConfig:
    """Lists the sources when it is made. `run` builds the rest on that same listing."""

    def __init__(self, path: str | os.PathLike[str], overrides: Iterable[str]) -> None:
        self._path, self._overrides = path, list(overrides)
        made: dict[str, Any] = {}

        class Remembering(Pipeline):
            @classmethod
            def _from_source(cls, data: Any, options: Mapping[str, Any], label: str = "source") -> Self:
                if (key := repr((data, options, label))) not in made:
                    made[key] = super()._from_source(data, options, label)
                return cls(made[key]._run)

        class WithoutTokenizers(Remembering):
            @classmethod
            def _from_source(cls, data: Any, options: Mapping[str, Any], label: str = "source") -> Self:
                left_out = _NEED_A_TOKENIZER if options.get("tokenizer") else ()
                return super()._from_source(data, {k: v for k, v in options.items() if k not in left_out}, label)

        self._remembering, self._root = Remembering, layers.load(path, self._overrides)
        for key, node in _known_keys(self._root, (), ConfigFile).items():
            node.evaluate((key,))  # an unset variable shows before anything is fetched
        builder = _Builder(WithoutTokenizers)
        builder.make_sources(self._root, listed=True)
        self._catalogs: dict[KeyPath, Catalog] = {
            keys: sources_in(pipeline._run.root)[0].location.catalog for keys, pipeline in builder._sources.items()
        }

    def run(self) -> Run:
        return build(self._remembering, self._path, self._overrides)._run

    def sources(self) -> dict[str, dict[str, Any]]:
        """Each one's files, bytes, and shares by step: by the weights, or where there are none by size."""
        shares = self._shares(self._root, ()).by_source
        last_names = [keys[-1] for keys in shares]
        sources = {}
        for keys, by_step in shares.items():
            catalog, mix = self._catalogs[keys], self._mix_options(self._root.at(*keys[:-2]), keys[:-2])
            in_files = isinstance(catalog, FileCatalog)
            name = str(keys[-1]) if last_names.count(keys[-1]) == 1 else "/".join(map(str, keys[1::2]))
            sources[name] = {
                "files": len(catalog.sizes) if in_files else None,
                "bytes": int(catalog.sizes.sum()) if in_files else None,
                "share": by_step[0],
                "shares": [{"step": step, "share": share} for step, share in by_step.items()],
                "share_of": mix.by or "bytes",
            }
        return sources

    def _mix_options(self, node: Node, keys: KeyPath) -> InterleaveOptions:
        if (mix := node.mapping(keys).get("mix")) is None or not mix.mapping((*keys, "mix")):
            return InterleaveOptions.checked("interleave", {})
        values = mix.evaluate((*keys, "mix"))
        with _placed(mix, (*keys, "mix")):
            return InterleaveOptions.checked("interleave", values)

    def _shares(self, node: Node, keys: KeyPath) -> _Shares:
        if keys in self._catalogs:
            return _Shares(float(self._catalogs[keys].sizes.sum()) * _copies(node, keys), {keys: {0: 1.0}})
        entries = sorted(node.at("sources").mapping(keys).items())
        inputs = [self._shares(entry, (*keys, "sources", name)) for name, entry in entries]
        options, sizes = self._mix_options(node, keys), [inner.nbytes for inner in inputs]
        # Weights that do not fit the inputs are for `run` to refuse.
        weighted = sorted(options.weights or ()) == [name for name, _ in entries]
        steps = options.named_steps() if weighted else [0]
        weights = list(map(options.weights_at, steps)) if weighted else [sizes]
        fractions = np.array(weights) / np.maximum(np.sum(weights, axis=1, keepdims=True), 1e-300)
        by_source = {
            source: {step: round(outer * by_step[0], 6) for step, outer in zip(steps, column, strict=True)}
            if len(by_step) == 1
            else by_step
            for inner, column in zip(inputs, fractions.T.tolist(), strict=True)
            for source, by_step in inner.by_source.items()
        }
        return _Shares(sum(sizes) * _copies(node, keys), by_source)


def _copies(entry: Node, keys: KeyPath) -> float:
    """What the entry's `multiply` stages make of its size, where that takes no look at the records."""
    listed = entry.at("transforms").value if "transforms" in entry.mapping(keys) else []
    stages = [item.at("multiply", "k") for item in listed if isinstance(item, Node) and item.at("multiply") is not item]
    factors = [stage.evaluate((*keys, "multiply")) for stage in stages]
    return float(np.prod([factor for factor in factors if isinstance(factor, int | float)]))
