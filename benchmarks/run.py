"""Time logdens beside NumPyro, BlackJAX, nutpie and Stan. The method is in benchmarks/README.md."""

import argparse
import collections
import json
import tempfile
import time
from pathlib import Path

import logdens as ld
from benchmarks import measure, report, score, suite
from benchmarks.contest import SAMPLERS, Limits, Problem, measure_mcmc_run, measure_sampler

QUICK_TARGETS = ["closure", "eight_schools", "kidiq", "wells"]
QUICK_SAMPLERS = ["logdens", "numpyro", "blackjax"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    add, names = parser.add_argument, [*suite.GROUPS, *suite.CASES]
    add("--targets", nargs="+", choices=names, metavar="NAME", help=f"{', '.join(names)} (default: main held-out)")
    add("--samplers", nargs="+", choices=SAMPLERS, help="default: all")
    add("--quick", action="store_true", help="default to four small targets, beside NumPyro and BlackJAX")
    add("--seeds", type=int, default=5, help="warm fits of each sampler (default: 5)")
    add(
        "--cap",
        type=float,
        default=6.0,
        help="start no seed that takes a metric's fits past these seconds (default: 6)",
    )
    add("--limit", type=float, default=40.0, help="stop a fit after these seconds (default: 40)")
    add("--out", type=Path, default=measure.ROOT / "build" / "benchmarks", metavar="DIR", help="where results go")
    add("--update", action="store_true", help="keep the results in --out, and replace only those that are run again")
    options = parser.parse_args()
    if options.seeds < 1 or options.limit <= 0:
        parser.error("--seeds and --limit must be positive")
    options.samplers = options.samplers or (QUICK_SAMPLERS if options.quick else list(SAMPLERS))
    asked = options.targets or (QUICK_TARGETS if options.quick else ["main", "held-out"])
    options.targets = list(dict.fromkeys(name for choice in asked for name in suite.GROUPS.get(choice, [choice])))
    return options


class FitScorer:
    """Scores the fits of one target. Where it has no reference, it keeps their moments to compare the samplers."""

    def __init__(self, name: str) -> None:
        try:
            self.reference = score.load_reference(name)
        except ld.NormalizationError as error:
            print(f"{name}: no reference, as quadrature failed: {error}")
            self.reference = None
        self.first: score.Reference | None = None
        self.moments: dict[tuple[str, str], list[score.Moments]] = collections.defaultdict(list)

    def __call__(self, sampler: str, configuration: str, draws: dict) -> dict:
        verdict = score.score_fit(draws, self.reference)
        if not self.reference and not verdict["failure"]:
            self.first = self.first or score.Reference.of_draws(draws)
            self.moments[sampler, configuration].append(self.first.estimate_moments(draws))
        return verdict

    def compare_with_logdens(self, sampler: str, configuration: str) -> float | None:
        """The distance between all the valid fits of a peer's configuration and all those of logdens."""
        runs = self.moments[sampler, configuration], self.moments["logdens", "automatic"]
        return score.compare_moments(*runs) if all(runs) and sampler != "logdens" else None


def main() -> None:
    options, start = parse_arguments(), time.perf_counter()
    options.out.mkdir(parents=True, exist_ok=True)
    path = options.out / "results.json"
    results = json.loads(path.read_text()) if options.update and path.exists() else {"targets": {}}
    results |= {"machine": measure.get_machine_info(), "seeds": options.seeds}
    limits, missing = Limits(options.seeds, options.limit, options.cap), {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.targets:
            if not suite.CASES[name].is_available():
                results["targets"][name] = {"skipped": "needs posteriordb in LOGDENS_DATA"}
                name += "_like"
                if name not in suite.SYNTHETIC:
                    continue
            case, judge = suite.CASES[name], FitScorer(name)
            problem = Problem(case.model, case.data(), suite.build_kernel(name).unconstrained().dim, case.forms)
            entry = results["targets"][name] = {
                "group": "main"
                if name in suite.SYNTHETIC
                else next(g for g in suite.GROUPS if name in suite.GROUPS[g]),
                "dim": problem.dim,
                "linear_normal": case.linear_normal,
                "reference": case.reference if judge.reference else None,
                "samplers": results["targets"].get(name, {}).get("samplers", {}),
            }
            for sampler in options.samplers:
                if any(case.forms) and sampler == "stan":
                    continue
                record = missing.get(sampler) or measure_sampler(sampler, problem, judge, limits, scratch)
                record["distance_from_logdens"] = judge.compare_with_logdens(sampler, record.get("metric", ""))
                if any(case.forms) and sampler == "logdens" and record["first_call"]:
                    record["mcmc_run"] = measure_mcmc_run(problem, record["first_call"])
                entry["samplers"][sampler] = record
                results["machine"] |= record.get("versions", {})
                if "skipped" in record:
                    missing[sampler] = record
                print(
                    f"{time.perf_counter() - start:5.0f} s  {name}, {report.format_log_line(sampler, record)}",
                    flush=True,
                )
                report.save_results(results, options.out)
    report.publish_results(results, options.out)


if __name__ == "__main__":
    main()
