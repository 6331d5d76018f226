"""The tables of the accelerator benchmark."""

from collections import defaultdict

from benchmarks.contest import compute_ess_rate
from benchmarks.measure import format_machine_info, format_table


def format_label(record: dict) -> str:
    """A job in a few words."""
    settings = [str(record[key]) for key in ("target", "chains", "precision", "metric", "where") if key in record]
    return f"{record['function']} ({', '.join(settings)})"


def format_markdown(results: dict) -> str:
    sections = defaultdict(list)
    for record in results["jobs"]:
        if "problem" not in record:
            sections[record["section"]].append(record)
    writers = {
        "checks": _format_checks,
        "gradients": _format_gradients,
        "quadrature": _format_quadrature,
        "rows": _format_fits,
        "chains": _format_fits,
    }
    parts = [f"## {name.capitalize()}\n\n{writers[name](records)}" for name, records in sections.items()]
    problems = defaultdict(list)
    for record in results["jobs"]:
        if problem := record.get("problem") or record.get("failure"):
            problems[problem.splitlines()[0][:200]].append(format_label(record))
    if problems:
        parts.append("## No result\n\n" + "\n".join(f"- {why}: {'; '.join(jobs)}" for why, jobs in problems.items()))
    return "\n\n".join([format_machine_info(results["machine"]) + ".", *parts]) + "\n"


def _format_checks(records: list[dict]) -> str:
    rows = [
        [format_label(record), "passed" if record["passed"] else "FAILED", record.get("error")] for record in records
    ]
    return format_table(["Check", "Result", "Error"], rows)


def _format_gradients(records: list[dict]) -> str:
    def build_row(record: dict) -> list:
        logdens_us, numpyro_us, read = (record[f"{name}_us"] for name in ("logdens", "numpyro", "read"))
        return [
            record["target"],
            record["where"],
            record["precision"],
            logdens_us,
            numpyro_us,
            read,
            numpyro_us / logdens_us,
            logdens_us / read,
        ]

    header = ["Target", "On", "Precision", "logdens us", "NumPyro us", "Read us", "NumPyro / logdens", "logdens / read"]
    return format_table(header, sorted(map(build_row, records), key=_get_sort_key))


def _format_quadrature(records: list[dict]) -> str:
    rows = [[r["target"], r["where"], r["first_call"], r["seconds"], f"{r['log_z']:.7f}", r["error"]] for r in records]
    return format_table(
        ["Target", "On", "First call s", "Warm s", "log Z", "Stated error"], sorted(rows, key=_get_sort_key)
    )


def _format_fits(records: list[dict]) -> str:
    def get_setting(record: dict) -> list:
        return [record[key] for key in ("target", "chains", "where", "precision")]

    def build_row(record: dict) -> list:
        peers = [
            compute_ess_rate([other])
            for other in records
            if "metric" in other and get_setting(other) == get_setting(record)
        ]
        ratio = compute_ess_rate([record]) / max(peers) if any(peers) and "metric" not in record else None
        name = f"NumPyro {record['metric']}" if "metric" in record else "logdens"
        name += ", earlier run" if record.get("reused") else ""
        speed = [compute_ess_rate([record]) or "failed", 1000 * record["ess"] / record["gradients"]]
        return [
            *get_setting(record),
            name,
            record["first_call"],
            record["seconds"],
            *speed,
            record["divergences"],
            ratio,
        ]

    header = ["Target", "Chains", "On", "Precision", "Sampler", "First s", "Warm s", "ESS/s", "ESS/1000 grad", "Div."]
    return format_table([*header, "Over NumPyro"], sorted(map(build_row, records), key=_get_sort_key))


def _get_sort_key(row: list) -> tuple:
    """By size, which is the length of the target's name, then by the setting."""
    return len(row[0]), *row[:4]
