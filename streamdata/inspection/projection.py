"""What a run will make of its sources, step by step, worked out from what one pass over each delivers.

The run is cut into slices. Each slice's rows are handed down the tree: a mix divides them by its weights, and gives
what a capped input may not take to the others. The rules are those of `transforms/mixing/budgeted.py`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np

from streamdata.core.stage import Stage
from streamdata.core.timeline import Timeline
from streamdata.inspection.measuring import Measure
from streamdata.inspection.parts import count_sources, is_indivisible
from streamdata.runtime.program.length import Steps
from streamdata.runtime.program.rewrite import holds_caps
from streamdata.runtime.run import Run
from streamdata.transforms.mixing.interleave import InterleaveOptions
from streamdata.transforms.mixing.shortfall import LEAST_SHORTFALL, divided
from streamdata.transforms.mixing.weighted import weighted_mix

_SLICES, _SLICES_IN_A_SEARCH, _HALVINGS = 200, 24, 16
_LEAST_SPARE, _MOST_SPARE = 0.03, 0.25  # of the caps
_NEVER_RUNS_OUT = 1e12  # times its sample, for a source whose size is unknown
_ROUNDING = 1e-9


class _Part:
    """Sources that keep their proportions. Amounts are in rows."""

    def __init__(self, sources: range, rows: float, sizes: dict[str, float], stretch: float, made: list[float]) -> None:
        """`rows` and `sizes` are of `stretch` passes, and `made` is as `Origin.passes_made` gives it."""
        self.sources, self.measured_rows, self.given = sources, rows, 0.0
        self.in_a_row = {unit: size / rows if rows else 0.0 for unit, size in sizes.items()}
        self.rows_in_a_pass, self._before, self._left = rows / stretch, made[0], np.diff(made).tolist()
        self.begun_passes = len(self._left)

    @property
    def passes(self) -> float:
        return self._before + (self.given / self.rows_in_a_pass if self.given else 0.0)

    def rows_in_pass(self, number: int) -> float:
        """Earlier runs may have left only a part of it."""
        return self.rows_in_a_pass * (self._left[number] if number < self.begun_passes else 1)

    def room(self, step: float, done: float) -> float:
        return math.inf if self.measured_rows else 0.0

    def give(self, rows: float) -> None:
        self.given += rows


class _Mix(ABC):
    """Each pass of its own is `stretch` of its leading input's."""

    begun_passes = 0
    sources: range
    in_a_row: dict[str, float]
    rows_in_a_pass: float

    def __init__(self, inputs: list["_Part | _Mix"], stretch: float, *, led_by_slowest: bool = False) -> None:
        self.inputs, self._stretch, self._leader = inputs, stretch, min if led_by_slowest else max
        self.sources = range(inputs[0].sources.start, inputs[-1].sources.stop)

    @property
    def passes(self) -> float:
        return self._leader(inner.passes for inner in self.inputs) / self._stretch

    def rows_in_pass(self, number: int) -> float:
        return self.rows_in_a_pass

    def room(self, step: float, done: float) -> float:
        """How many more rows it may give until so much of the run is `done`."""
        return sum(inner.room(step, done) for inner in self.inputs)

    @abstractmethod
    def give(self, rows: float) -> None:
        """After `room`, and no more than that."""

    def _hand_down(self, amounts: np.ndarray) -> None:
        for inner, amount in zip(self.inputs, amounts.tolist(), strict=True):
            if amount > 0:
                inner.give(amount)
        self._note_shares(amounts)

    def _note_shares(self, amounts: np.ndarray) -> None:
        """To a mix further up it is an input like any other, of the make-up that it had last."""
        shares = list(zip(self.inputs, (amounts / (amounts.sum() or 1)).tolist(), strict=True))
        self.in_a_row = {
            unit: sum(inner.in_a_row[unit] * share for inner, share in shares) for unit in ("tokens", "documents")
        }
        paces = [share / inner.rows_in_a_pass for inner, share in shares if share]
        self.rows_in_a_pass = self._stretch / self._leader(paces) if paces else 0.0


class _EvenMix(_Mix):
    """Without weights, the inputs end each pass together."""

    def __init__(self, inputs: list["_Part | _Mix"], stretch: float) -> None:
        super().__init__(inputs, stretch)
        self.begun_passes = max(inner.begun_passes for inner in inputs)
        self._pass, self._given_in_pass = 0, 0.0
        self._note_shares(self._offers(self.begun_passes))

    def _offers(self, number: int) -> np.ndarray:
        return np.array([inner.rows_in_pass(number) for inner in self.inputs])

    def rows_in_pass(self, number: int) -> float:
        return float(self._offers(number).sum()) * self._stretch

    def give(self, rows: float) -> None:
        while rows > 0:
            offers = self._offers(self._pass)
            left = offers.sum() - self._given_in_pass if self._pass < self.begun_passes else math.inf
            if (taken := min(rows, left)) > 0:
                self._hand_down(offers * taken / offers.sum())
            rows, self._given_in_pass = rows - taken, self._given_in_pass + taken
            if taken == left:
                self._pass, self._given_in_pass = self._pass + 1, 0.0


class _WeightedMix(_Mix):
    def __init__(
        self,
        inputs: list["_Part | _Mix"],
        stretch: float,
        options: InterleaveOptions,
        caps: list[float],
        *,
        capped: bool,
    ) -> None:
        """`capped` says that a cap lies on the mix itself, which goes by its fastest input."""
        super().__init__(inputs, stretch, led_by_slowest=options.until == "all_exhausted" and not capped)
        self._options, self._caps, self._before = options, caps, [inner.passes for inner in inputs]
        self.held_back, self._rooms = np.zeros(len(inputs), dtype=bool), np.zeros(len(inputs))
        self._absent = np.ones(len(inputs), dtype=bool)  # so far
        self._joined_at = np.zeros(len(inputs))  # how much of the run is done when each first has a weight
        self._step, self._given_weights = 0.0, np.array(options.weights_at(0))
        self._weights = self._weights_in_rows(0)
        self._note_shares(self._weights)

    def pass_time(self, done: float) -> None:
        """After each slice."""
        self._joined_at[self._absent] = done

    def room(self, step: float, done: float) -> float:
        self._weights = self._weights_in_rows(step)
        self._absent &= self._given_weights == 0
        for index, (inner, cap, before) in enumerate(zip(self.inputs, self._caps, self._before, strict=True)):
            due = (done - self._joined_at[index]) / max(1 - self._joined_at[index], _ROUNDING)
            room = inner.room(step, due) if self._weights[index] else 0.0
            if room and cap < math.inf:
                room = min(room, max(0.0, before + (cap - before) * due - inner.passes) * inner.rows_in_a_pass)
            self._rooms[index] = room
        return float(self._rooms.sum())

    def give(self, rows: float) -> None:
        amounts, held_back = divided(rows, self._weights, self._rooms, _ROUNDING)
        self.held_back |= held_back
        if rows >= self._rooms.sum() * (1 - _ROUNDING):
            self.held_back |= self._weights > 0
        self._hand_down(amounts)

    def _weights_in_rows(self, step: float) -> np.ndarray:
        if step != self._step:
            self._step, self._given_weights = step, np.array(self._options.weights_at(step))
        sizes = np.array([inner.in_a_row[self._options.by or "documents"] or math.inf for inner in self.inputs])
        return np.asarray(self._given_weights / sizes)


@dataclass(frozen=True)
class Projection:
    """The arrays have a column for each source. Passes are over its files, as `loader.stats()` counts them."""

    unit: str  # what the shares are of
    steps: np.ndarray  # where each slice begins, and the last one ends
    amounts: np.ndarray  # in that unit, trained on in each slice
    epochs: np.ndarray  # how often the measured pass has been gone through, at each of `steps`
    passes_in_epoch: np.ndarray
    passes_before: np.ndarray  # in the runs that it continues
    max_passes: np.ndarray  # the tightest above each source, as it is written
    caps: np.ndarray  # the passes that it allows, which are more under `multiply`
    held_back: np.ndarray  # whether a cap ever keeps it below its weight
    fills: bool  # whether the caps leave enough for every slice

    @cached_property
    def passes(self) -> np.ndarray:
        return np.asarray(self.epochs * self.passes_in_epoch)

    def shares(self, first: float = -math.inf, stop: float = math.inf) -> np.ndarray:
        amounts = self.amounts[(first <= self.steps[:-1]) & (self.steps[:-1] < stop)].sum(axis=0)
        return np.asarray(amounts / (amounts.sum() or 1))


class _Above(NamedTuple):
    """What the stages between a node and the rows mean for it."""

    stretch: float = 1  # `multiply` of a weighted mix, which repeats nothing, but which the measured pass has
    copies: float = 1  # passes over the files that any other `multiply` makes
    cap: float = math.inf  # in the node's own passes
    written_cap: float = math.inf


class _Model:
    def __init__(self, run: Run, measure: Measure) -> None:
        self._run, self._counted = run, list(measure.sources.values())
        self.unit = "tokens" if measure.total("tokens") else "documents"
        scales = np.array([1 if source["size_known"] else _NEVER_RUNS_OUT for source in self._counted])
        self.sizes = {
            unit: scales * [source[key] for source in self._counted]
            for unit, key in (("tokens", "tokens"), ("documents", "delivered"))
        }
        packed = run.program.rows is not None and run.program.rows.strategy != "pad"
        filling, total = ("tokens", "tokens") if packed else ("documents", "delivered")
        self._rows = self.sizes[filling] * measure.rows / (measure.total(total) or 1)
        self.passes_in_epoch, self.before, self.caps, self.max_passes = np.zeros((4, len(scales)))
        self._earlier = run.continued.totals_for(run.program.sources) if run.continued else {}
        self._parts: list[_Part] = []
        self._mixes: list[_WeightedMix] = []
        self.root = self._node(run.tree, count(), _Above())

    def _node(self, stage: Stage, numbers: Iterator[int], above: _Above) -> _Part | _Mix:
        stretch = 1.0
        while not (stage.mixes or is_indivisible(stage, self._run)):
            if stage.copies and stage.holds_weighted_mix and not stage.moves_onto_inputs:
                stretch *= stage.copies
            elif stage.copies:
                above = above._replace(copies=above.copies * math.ceil(stage.copies))
            stage = stage.inputs["input"]
        above = above._replace(stretch=above.stretch * stretch, cap=above.cap * stretch)
        if is_indivisible(stage, self._run):
            return self._part(stage, numbers, above)
        if (mix := weighted_mix(stage)) is None:
            return _EvenMix([self._node(inner, numbers, above) for inner in stage.inputs.values()], stretch)
        inputs, caps = [], []
        for inner, own_cap in zip(mix.inputs.values(), mix.options.caps(), strict=True):
            tightest = above._replace(cap=own_cap, written_cap=own_cap) if own_cap < above.cap else above
            inputs.append(self._node(inner, numbers, tightest))
            # A cap on a mix that has caps of its own holds for each of its inputs apart.
            caps.append(tightest.cap if holds_caps(mix) and not holds_caps(inner) else math.inf)
        self._mixes.append(_WeightedMix(inputs, stretch, mix.options, caps, capped=above.cap < math.inf))
        return self._mixes[-1]

    def _part(self, stage: Stage, numbers: Iterator[int], above: _Above) -> _Part:
        first, *others = (next(numbers) for _ in range(count_sources(stage)))
        sources = range(first, first + 1 + len(others))
        made = [self._passes_made(number, above.copies) for number in sources]
        self.caps[sources], self.max_passes[sources] = above.cap * above.copies, above.written_cap
        self.passes_in_epoch[sources] = (
            [self._counted[number]["passes"] for number in sources]
            if weighted_mix(stage)
            else above.copies * above.stretch
        )
        sizes = {unit: float(size[sources].sum()) for unit, size in self.sizes.items()}
        stretch = 1 if weighted_mix(stage) else above.stretch
        self._parts.append(_Part(sources, float(self._rows[sources].sum()), sizes, stretch, max(made)))
        return self._parts[-1]

    def _passes_made(self, number: int, copies: float) -> list[float]:
        """The account takes dropped records in a shuffle's last window for unused. The earlier runs' counts do not."""
        source, counted = self._run.program.sources[number], self._counted[number]
        made = source.passes_made()
        self.before[number] = self._earlier.get(source.label, {}).get(("passes", ""), made[0] * copies)
        if not (counted["drops"] and counted["delivered"]) or made[0] == made[-1]:
            return made
        most = min(made[-1], made[0] * counted["records"] / counted["delivered"])
        first = max(made[0], min(self.before[number] / copies, most))
        return list(np.interp(made, [made[0], made[-1]], [first, made[-1]]).tolist())

    def epochs(self) -> np.ndarray:
        epochs = [part.given / (part.measured_rows or 1) for part in self._parts]
        return np.repeat(epochs, [len(part.sources) for part in self._parts])

    def held_back(self) -> np.ndarray:
        held = np.zeros(len(self.caps), dtype=bool)
        for mix in self._mixes:
            for inner, is_held in zip(mix.inputs, mix.held_back, strict=True):
                held[inner.sources] |= is_held
        return held & (self.caps < math.inf)

    def fill(self, rows: float, step: float, done: float, *, may_go_early: bool) -> bool:
        """Gives a slice's rows, as far as the caps allow. Returns whether they did."""
        enough, latest = rows * (1 - _ROUNDING), 1.0 if may_go_early else min(1.0, done * (1 + LEAST_SHORTFALL))
        slice_end = done
        if (room := self.root.room(step, done)) < enough <= self.root.room(step, latest):
            for _ in range(_HALVINGS):  # when every input must wait, they run ahead of their caps together
                middle = (done + latest) / 2
                done, latest = (middle, latest) if self.root.room(step, middle) < enough else (done, middle)
            done = latest
        if room < enough:
            room = self.root.room(step, done)
        self.root.give(min(room, rows))
        if isinstance(self.root, _WeightedMix):  # only the outermost mix has a schedule
            self.root.pass_time(slice_end)
        return room >= enough


def phase_starts(run: Run) -> list[int]:
    """The run's first step, and the later ones that its schedule of weights names."""
    timeline, mix = run.program.timeline, run.program.mix
    named = mix.options.named_steps() if mix else []
    return [timeline.first_step, *(step for step in named if timeline.first_step < step < (timeline.end_step or 0))]


def project(run: Run, measure: Measure) -> Projection:
    return _project(run, measure, run.program.timeline, _SLICES)


def _spare(run: Run, measure: Measure, projection: Projection) -> float:
    """The first lane that runs out stops the run, and lanes differ the more, the fewer documents they have."""
    documents = projection.epochs[-1] @ [source["delivered"] for source in measure.sources.values()]
    known = all(source["size_known"] for source in measure.sources.values())
    return float(np.clip(2.5 * known / math.sqrt(documents / run.lanes + 1), _LEAST_SPARE, _MOST_SPARE))


def most_steps(run: Run, measure: Measure, projection: Projection) -> int | None:
    """The longest run that the caps fill with a little to spare, to within a hundredth; None if this one is such."""
    timeline, spare = run.program.timeline, _spare(run, measure, projection)

    def fits(steps: int) -> bool:
        shorter = replace(timeline, end_step=timeline.first_step + steps)
        return _project(run, measure, shorter, _SLICES_IN_A_SEARCH, spare).fills

    fitting, too_many = 0, (timeline.end_step or 0) - timeline.first_step
    if run.program.pace is None or fits(too_many):
        return None
    while too_many - fitting > max(1, fitting // 100):
        steps = (fitting + too_many) // 2 if fitting else max(1, too_many // 4)
        fitting, too_many = (steps, too_many) if fits(steps) else (fitting, steps)
    return fitting


def _last_arrival(run: Run) -> float:
    """The last step after which an input joins the mix. Until then, the others may use their caps early."""
    phases = run.program.mix.options.phases() if run.program.mix and run.program.pace else []
    return max(
        (step for (_, old), (step, new) in pairwise(phases) if any(b > a == 0 for a, b in zip(old, new, strict=True))),
        default=-math.inf,
    )


def _project(run: Run, measure: Measure, timeline: Timeline, slices: int, spare: float = 0) -> Projection:
    model, first, last_arrival = _Model(run, measure), timeline.first_step, _last_arrival(run)
    if isinstance(run.length, Steps):
        end = timeline.end_step or 0
        starts = {*np.linspace(first, end, slices + 1).round().astype(int).tolist(), *phase_starts(run)}
        steps = sorted(step for step in starts if step <= end)
        rows = [float(timeline.row_of(step)) for step in steps]
    else:
        passes = getattr(run.length, "epochs", 1)
        rows = [0, sum(model.root.rows_in_pass(done) * min(1, passes - done) for done in range(math.ceil(passes)))]
        steps = [first, timeline.step_of(max(1, math.ceil(rows[1])) - 1) + 1]
    # Rows that are skipped use up data, but are not trained on.
    skips = timeline.lane_skips.items()
    drawn = [row + timeline.lanes * sum(skipped for at, skipped in skips if at < row) for row in rows]
    epochs, fills = [model.epochs()], True
    for (start, stop), (before, after) in zip(pairwise(steps), pairwise(drawn), strict=True):
        wanted, done = (after - before) * (1 + spare), after / (drawn[-1] or 1)
        fills &= model.fill(wanted, (start + stop - 1) / 2, done, may_go_early=start < last_arrival)
        epochs.append(model.epochs())
    trained = np.diff(rows) / np.maximum(np.diff(drawn), _ROUNDING)
    by_step = np.array(epochs)
    return Projection(
        unit=model.unit,
        steps=np.array(steps),
        amounts=np.diff(by_step, axis=0) * model.sizes[model.unit] * trained[:, None],
        epochs=by_step,
        passes_in_epoch=model.passes_in_epoch,
        passes_before=model.before,
        max_passes=model.max_passes,
        caps=model.caps,
        held_back=model.held_back(),
        fills=fills or run.program.pace is None or not measure.rows,  # empty sources are no fault of a cap
    )
