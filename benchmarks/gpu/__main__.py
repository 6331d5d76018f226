"""Check logdens on an accelerator, then time it. The method is in benchmarks/README.md."""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.gpu import report
from benchmarks.gpu.plan import FULL, QUICK, Job
from benchmarks.measure import ROOT, format_number
from benchmarks.worker import IMPORT_TIMEOUT, Worker

JOBS = "benchmarks.gpu.jobs"
# A job is stopped at twice its usual time plus these seconds, which allow for a cold start.
SLACK = 20.0


class Workers:
    """A process for the accelerator and one for the CPU. They take turns, and one that fails is replaced."""

    def __init__(self) -> None:
        self.running: dict[str, Worker] = {}

    def start_worker(self, where: str) -> Worker:
        if where not in self.running:
            self.running[where] = Worker(**({"JAX_PLATFORMS": "cpu"} if where == "cpu" else {}))
            self.machine = self.running[where].send_request(IMPORT_TIMEOUT, "call", JOBS, "describe_device", {})
        return self.running[where]

    def run_job(self, job: Job, timeout_factor: float, deadline: float, scratch_directory: str) -> dict:
        """The job's figures, or its `problem`."""
        if deadline - time.monotonic() < job.seconds:
            return {"problem": "out of time"}
        timeout, keywords = timeout_factor * (2 * job.seconds + SLACK), dict(job.keywords)
        if "chains" in keywords:
            keywords["scratch_directory"] = scratch_directory
        if job.function in ("time_logdens", "check_draws"):
            # Left to itself, logdens might keep a small model on the CPU.
            keywords["placement"] = "vectorized" if job.where == "device" else "auto"
        try:
            worker = self.start_worker(job.where)
            timeout = max(0.0, min(timeout, deadline - time.monotonic()))
            return worker.send_request(timeout, "call", JOBS, job.function, keywords)
        except (OSError, EOFError, RuntimeError, ModuleNotFoundError) as error:
            self.running.pop(job.where).close()
            stopped = isinstance(error, TimeoutError)
            return {"problem": f"stopped after {timeout:.0f} s" if stopped else str(error) or "the process crashed"}

    def close(self) -> None:
        for worker in self.running.values():
            worker.close()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=list(FULL), help="run these sections, which share the whole time")
    add("--match", nargs="+", default=[""], metavar="TEXT", help="run the jobs whose label holds one of these")
    add("--seconds", type=float, default=440.0, help="the time for the whole run (default: 440)")
    add("--timeout-factor", type=float, default=1.0, help="multiply every job's timeout by this")
    add("--reuse", type=Path, metavar="JSON", help="take NumPyro's fits from an earlier run on the same machine")
    add("--quick", action="store_true", help="small sizes, which need no accelerator")
    add("--out", type=Path, default=ROOT / "build" / "benchmarks", metavar="DIR", help="where results go")
    return parser.parse_args()


def schedule_jobs(jobs: list[tuple[str, Job]], start: float, seconds: float, cost: Callable) -> Iterator[tuple]:
    """Each job with its section and deadline.

    Sections get time in proportion to their cost, and pass on what they leave. Jobs that did not fit, and then the
    extra ones, get what is left at the end. The checks may take all that they need.
    """
    regular, deferred = [(name, job) for name, job in jobs if not job.extra], []
    order, total = [name for name, _ in regular], sum(cost(*pair) for pair in regular) or 1.0
    for name, job in regular:
        so_far = sum(cost(*pair) for pair in regular if order.index(pair[0]) <= order.index(name))
        deadline = start + seconds * (1.0 if name == "checks" else so_far / total)
        if deadline - time.monotonic() < cost(name, job):
            deferred.append((name, job))
        else:
            yield name, job, deadline
    for name, job in deferred + [(name, job) for name, job in jobs if job.extra]:
        yield name, job, start + seconds


def load_earlier_fits(path: Path | None, machine: dict) -> dict[str, dict]:
    """NumPyro's finished fits in an earlier run, by label."""
    earlier = json.loads(path.read_text()) if path else {"machine": machine, "jobs": []}
    if any(earlier["machine"][key] != machine[key] for key in ("device", "jax", "numpyro")):
        print(f"{path} is from another device or version, so nothing is reused.")
        return {}
    fits = (record for record in earlier["jobs"] if record["function"] == "time_numpyro" and "ess" in record)
    return {report.format_label(record): record | {"reused": True} for record in fits}


def measure_all(options: argparse.Namespace, workers: Workers, scratch_directory: str) -> dict:
    start = time.monotonic()
    workers.start_worker("device")
    names = {"device": workers.machine["platform"], "cpu": "cpu"}
    if names["device"] == "cpu":
        if not options.quick:
            sys.exit("JAX finds no accelerator. Use --quick for sizes that suit a CPU.")
        names["device"] = "cpu as device"
    results = {"machine": workers.machine["facts"], "jobs": []}
    reused = load_earlier_fits(options.reuse, results["machine"])

    def describe_job(section: str, job: Job) -> dict:
        return {"section": section, "function": job.function, "where": names[job.where], **job.keywords}

    def estimate_seconds(section: str, job: Job) -> float:
        return 0.0 if report.format_label(describe_job(section, job)) in reused else job.seconds

    jobs = [
        (section, job)
        for section, members in (QUICK if options.quick else FULL).items()
        for job in members
        if section in (options.only or [section])
        and any(text in report.format_label(describe_job(section, job)) for text in options.match)
    ]
    for section, job, deadline in schedule_jobs(jobs, start, options.seconds, estimate_seconds):
        record = describe_job(section, job)
        outcome = reused.get(report.format_label(record)) or workers.run_job(
            job, options.timeout_factor, deadline, scratch_directory
        )
        results["jobs"].append(record | outcome)
        figures = ", ".join(f"{key} {format_number(value)}" for key, value in outcome.items() if key not in record)
        print(f"{time.monotonic() - start:4.0f} s  {report.format_label(record)}: {figures}", flush=True)
        (options.out / "gpu.json").write_text(json.dumps(results, indent=1))
        (options.out / "gpu.md").write_text(report.format_markdown(results))
    return results


def main() -> None:
    options, workers = parse_arguments(), Workers()
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch_directory:
        try:
            results = measure_all(options, workers, scratch_directory)
        finally:
            workers.close()
    print(f"\n{report.format_markdown(results)}")
    if not all(record.get("passed") for record in results["jobs"] if record["section"] == "checks"):
        sys.exit("A check failed, so the timings above are not to be trusted.")


if __name__ == "__main__":
    main()
