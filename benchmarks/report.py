"""The tables and the chart of a run. `python -m benchmarks.report DIR` redraws them from DIR/results.json."""

import importlib.util
import json
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.contest import SAMPLERS, compute_ess_rate
from benchmarks.measure import format_machine_info, format_number, format_table

Measure = Callable[[dict], float | None]


def _get_fits(record: dict) -> list[dict]:
    return record["fits"][record["metric"]] if "fits" in record else []


def _build_median_measure(value: Callable[[dict], float]) -> Measure:
    return lambda record: float(statistics.median(map(value, _get_fits(record)))) if _get_fits(record) else None


def get_warm_rate(record: dict) -> float | None:
    return compute_ess_rate(_get_fits(record)) if _get_fits(record) else None


def get_first_call(record: dict) -> float | None:
    return record.get("first_call")


def get_megabytes(record: dict) -> float | None:
    return next((fits[0]["megabytes"] for fits in record.get("fits", {}).values() if fits), None)


def get_divergences(record: dict) -> float | None:
    return statistics.fmean(fit["divergences"] for fit in _get_fits(record)) if _get_fits(record) else None


OTHER_MEASURES: dict[str, Measure] = {
    "ESS per 1,000 gradients, warm-up included": _build_median_measure(
        lambda fit: 1000 * fit["ess"] / fit["gradients"]
    ),
    "Microseconds of the whole fit per gradient": _build_median_measure(
        lambda fit: 1e6 * fit["seconds"] / fit["gradients"]
    ),
    "Peak memory of the largest process by the end of the first fit, MB": get_megabytes,
}


def compute_ratio(entry: dict, measure: Measure, best: Callable) -> float | None:
    """logdens's figure over the best of the peers that have one."""
    figures = {sampler: measure(record) for sampler, record in entry["samplers"].items()}
    own_value, peer_values = figures.pop("logdens", None), [value for value in figures.values() if value]
    return own_value / best(peer_values) if own_value is not None and peer_values else None


def format_log_line(sampler: str, record: dict) -> str:
    """One sampler's result on one target, for the log."""
    if "skipped" in record:
        return f"{SAMPLERS[sampler]}: skipped, {record['skipped']}"
    rate, first_call = format_number(get_warm_rate(record)), format_number(get_first_call(record))
    summary = f"{rate} ESS/s ({record['metric']}), first call {first_call} s"
    return "; ".join([f"{SAMPLERS[sampler]}: {summary}", *_format_remarks(record)])


def format_markdown(results: dict) -> str:
    targets, samplers = _select_measured(results)

    def format_section(title: str, cell: Callable[[dict], object], **last: Callable[[dict], object]) -> str:
        rows = [
            [
                name,
                *(cell(entry["samplers"].get(sampler, {})) for sampler in samplers),
                *(f(entry) for f in last.values()),
            ]
            for name, entry in targets.items()
        ]
        return f"## {title}\n\n" + format_table(["Target", *(SAMPLERS[sampler] for sampler in samplers), *last], rows)

    def format_warm_cell(record: dict) -> str:
        if not _get_fits(record):
            return "no fit" if "fits" in record else "skipped" if record else "-"
        fewer = f" ({len(_get_fits(record))})" if len(_get_fits(record)) < results["seeds"] else ""
        return f"{format_number(get_warm_rate(record)) if get_warm_rate(record) else 'failed'}{fewer}"

    def numpyro_default(entry: dict) -> float | None:
        fits = entry["samplers"].get("numpyro", {}).get("fits", {})
        return get_divergences({"fits": fits, "metric": "diagonal"}) if "diagonal" in fits else None

    parts = [
        format_machine_info(results["machine"]) + ".",
        format_section(
            "Smallest bulk or tail ESS per second, warm",
            format_warm_cell,
            **{"logdens / best": lambda e: compute_ratio(e, get_warm_rate, max)},
        ),
        f"The median of {results['seeds']} seeds, or of the number in brackets. A fit that fails counts as zero.",
        "\n".join(_format_means(targets)),
        format_section(
            "First call, seconds",
            get_first_call,
            **{"logdens / fastest": lambda e: compute_ratio(e, get_first_call, min)},
        ),
        *(format_section(title, measure) for title, measure in OTHER_MEASURES.items()),
        format_section("Divergences per fit", get_divergences, **{"NumPyro, diagonal": numpyro_default}),
        format_section("Form and metric", lambda record: record.get("metric"), **{"logdens ok": _format_ok_count}),
        format_section(
            "Difference from logdens, over the allowance", lambda record: record.get("distance_from_logdens")
        ),
    ]
    notes = [f"- {note}" for note in dict.fromkeys(_format_notes(results))]
    return "\n\n".join(filter(None, parts + (["## Notes", "\n".join(notes)] if notes else []))) + "\n"


def _format_ok_count(entry: dict) -> str:
    fits = _get_fits(entry["samplers"].get("logdens", {}))
    return f"{sum(bool(fit.get('is_ok')) for fit in fits)} / {len(fits)}"


def _select_measured(results: dict) -> tuple[dict, list[str]]:
    targets = {name: entry for name, entry in results["targets"].items() if "samplers" in entry}
    return targets, [name for name in SAMPLERS if any(name in entry["samplers"] for entry in targets.values())]


def _format_means(targets: dict) -> Iterator[str]:
    for group in dict.fromkeys(entry["group"] for entry in targets.values()):
        ratios = {
            name: compute_ratio(entry, get_warm_rate, max) for name, entry in targets.items() if entry["group"] == group
        }
        known = {name: value for name, value in ratios.items() if value}
        if not known:
            continue
        others = [value for name, value in known.items() if not targets[name]["linear_normal"]]
        speedup = format_number(statistics.geometric_mean(known.values()))
        text = f"- {len(known)} {group} targets: {speedup} times the best peer"
        text += " in geometric mean"
        if 0 < len(others) < len(known):
            text += f", and {format_number(statistics.geometric_mean(others))} without the linear-normal ones"
        text += f". Behind on: {', '.join(name for name, value in known.items() if value < 1) or 'none'}."
        if left_out := [name for name in ratios if name not in known]:
            text += f" Left out, as logdens or every peer has no fit that counts: {', '.join(left_out)}."
        if absent := [name for name in known if any(map(_has_failed, targets[name]["samplers"].values()))]:
            text += f" A peer has no fit that counts on: {', '.join(absent)}."
        yield text


def _has_failed(record: dict) -> bool:
    return "fits" in record and not get_warm_rate(record)


def _format_remarks(record: dict) -> Iterator[str]:
    fits = _get_fits(record)
    if failures := [fit["failure"] for fit in fits if fit["failure"]]:
        yield f"{len(failures)} of {len(fits)} fits failed ({', '.join(failures)})"
    if (distance := record.get("distance_from_logdens") or 0) > 1:
        yield f"differs from logdens by {distance:.2f} times the allowance"
    if (seconds := record.get("mcmc_run")) and seconds < record["first_call"]:
        yield f"NumPyro's MCMC.run ends sooner than the first call, after {seconds:.2f} s"
    for metric, problem in record["problems"].items():
        yield f"{metric} metric: {problem.strip().splitlines()[0][:200]}"


def _format_notes(results: dict) -> Iterator[str]:
    targets, _ = _select_measured(results)
    if unchecked := [name for name, entry in targets.items() if not entry["reference"]]:
        yield f"No reference, so judged by R-hat and compared with each other: {', '.join(unchecked)}."
    for name, entry in results["targets"].items():
        if "skipped" in entry:
            yield f"{name} was skipped: it {entry['skipped']}."
        for sampler, record in entry.get("samplers", {}).items():
            if "skipped" in record:
                yield f"{SAMPLERS[sampler]} was skipped: {record['skipped']}."
            elif remarks := list(_format_remarks(record)):
                yield f"{name}, {SAMPLERS[sampler]}: {'; '.join(remarks)}."


def plot_chart(results: dict, path: Path) -> None:
    """A dot for each sampler on each target: warm ESS per second, and the first call."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    targets, samplers = _select_measured(results)
    chart = Figure(figsize=(10, 1.7 + 0.3 * len(targets)), layout="constrained")
    panels = chart.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    styles = dict(
        zip(SAMPLERS, zip("o^sDv", ("black", "#0072b2", "#e69f00", "#009e73", "#cc79a7"), strict=True), strict=True)
    )
    titles = ("Smallest bulk or tail ESS per second, warm (more is better)", "First call, seconds (less is better)")
    for axes, measure, title, ticks in zip(
        panels, (get_warm_rate, get_first_call), titles, ((1,), (1, 2, 5)), strict=True
    ):
        for sampler in samplers:
            values = [measure(entry["samplers"].get(sampler, {})) or float("nan") for entry in targets.values()]
            marker, colour = styles[sampler]
            fill = colour if sampler == "logdens" else "none"
            axes.plot(values, range(len(targets)), marker, color=colour, mfc=fill, mew=1.4, label=SAMPLERS[sampler])
        axes.set(xscale="log", xlabel=title, ylim=(len(targets) - 0.5, -0.5))
        axes.xaxis.set(major_locator=LogLocator(subs=ticks), minor_formatter=NullFormatter())
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: format_number(float(value))))
        axes.grid(color="0.9")
        axes.spines[["top", "right"]].set_visible(False)
    ratios = {name: compute_ratio(entry, get_warm_rate, max) for name, entry in targets.items()}
    labels = [f"{name} ({value:.1f}x)" if value else name for name, value in ratios.items()]
    panels[0].set_yticks(range(len(targets)), labels)
    chart.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
    caption = (
        f"{results['machine']['hardware']}, JAX {results['machine']['jax']}. In brackets: logdens over the best peer."
    )
    chart.supxlabel(caption + " Fits that fail have no warm mark.", fontsize="small", color="0.4")
    chart.savefig(path, dpi=130)


def save_results(results: dict, output_directory: Path) -> None:
    (output_directory / "results.json").write_text(json.dumps(results, indent=1))
    (output_directory / "results.md").write_text(format_markdown(results))


def publish_results(results: dict, output_directory: Path) -> None:
    """Print the tables, and write them with the JSON and the chart."""
    save_results(results, output_directory)
    print(f"\n{format_markdown(results)}\nWritten to {output_directory}.")
    if importlib.util.find_spec("matplotlib") is None:
        print("The chart needs Matplotlib.")
    elif _select_measured(results)[0]:
        plot_chart(results, output_directory / "results.png")


if __name__ == "__main__":
    publish_results(json.loads((Path(sys.argv[1]) / "results.json").read_text()), Path(sys.argv[1]))
