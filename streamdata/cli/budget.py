"""What `check` and `stats` say of each source's part in the run."""

from typing import Any

from streamdata.cli.text import percent

_MOST_NAMED = 4


def header(sources: dict[str, dict[str, Any]]) -> list[str]:
    unit = "tokens" if "tokens_in_run" in next(iter(sources.values())) else "documents"
    return [f"{unit} in run", "share", "passes", *["cap"] * _any_capped(sources)]


def cells(sources: dict[str, dict[str, Any]]) -> dict[str, list[object]]:
    capped = _any_capped(sources)
    return {
        name: [
            source.get("tokens_in_run", source.get("documents_in_run")),
            percent(source["share"]),
            _passes(source),
            *[_cap(source)] * capped,
        ]
        for name, source in sources.items()
    }


def notes(sources: dict[str, dict[str, Any]]) -> list[str]:
    several = [
        f"{source['passes_in_epoch']:g} over {name}"
        for name, source in sources.items()
        if source["passes_in_epoch"] > 1
    ]
    listed = ", ".join(several[:_MOST_NAMED]) + ", …" * (len(several) > _MOST_NAMED)
    return [f"Passes are over a source's files, and one epoch makes {listed}."] if several else []


def _any_capped(sources: dict[str, dict[str, Any]]) -> bool:
    return any(source["cap"] is not None for source in sources.values())


def _passes(source: dict[str, Any]) -> str:
    if source["passes"] is None:
        return "size unknown"
    return f"{source['passes']:g}" + (f" after {source['passes_before']:g}" if source["passes_before"] else "")


def _cap(source: dict[str, Any]) -> str:
    if source["cap"] is None:
        return ""
    multiplied = f" ({source['cap']:g} with multiply)" * (source["cap"] != source["max_passes"])
    return f"{source['max_passes']:g}{multiplied}, {'binds' if source['cap_binds'] else 'not reached'}"


def too_long(largest: dict[str, int], *, estimated: bool) -> str:
    basis = " The sizes are from a sample; `streamdata stats --all` counts them." * estimated
    fault = (
        "barely fill the run, which may stop just before its end" if largest["barely_fills"] else "cannot fill the run"
    )
    if not largest["num_steps"]:
        return f"max_passes: the caps {fault}. Raise them, add data, or give a weight to a source without a cap.{basis}"
    tokens = f"{largest['num_tokens']:,} tokens, or " if "num_tokens" in largest else ""
    return (
        f"max_passes: the caps {fault}. The largest budget that fits is about {tokens}{largest['num_steps']:,} steps. "
        f"Shorten the run, raise max_passes or add data.{basis}"
    )
