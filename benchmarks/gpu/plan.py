"""What is measured, in order. Within a section the comparisons that matter most come first, in case time runs out."""

from typing import NamedTuple

PRECISIONS = ("float64", "float32")
SCHOOLS, RADON = "eight_schools_like", "radon_like"


class Job(NamedTuple):
    """A function of `jobs` with its keywords, to run on "device" or "cpu".

    `seconds` is about what it takes on an H100 with 16 cores. An `extra` job waits until every section is done.
    """

    function: str
    where: str
    seconds: float
    extra: bool
    keywords: dict


def _build_job(
    function: str, seconds: float, target: str, where: str = "device", extra: bool = False, **keywords
) -> Job:
    return Job(function, where, seconds, extra, {"target": target, **keywords})


def _build_logdens_job(seconds: float, target: str, chains: int = 4, precision: str = "float64", **more) -> Job:
    return _build_job("time_logdens", seconds, target, chains=chains, precision=precision, **more)


def _build_numpyro_job(
    seconds: float, target: str, chains: int = 4, precision: str = "float64", metric="diagonal", **more
) -> Job:
    return _build_job("time_numpyro", seconds, target, chains=chains, precision=precision, metric=metric, **more)


def _format_logistic_name(rows: float, columns: int = 50) -> str:
    return f"logistic {int(rows)}x{columns}"


SMALL, LARGE, HUGE = _format_logistic_name(300, 3), _format_logistic_name(1e6), _format_logistic_name(1e7, 20)
CHECKS = [
    *(_build_job("check_gradient", 6, _format_logistic_name(2e4), precision=precision) for precision in PRECISIONS),
    _build_job("check_quadrature", 2, "closure"),
    *(_build_job("check_draws", 6, SMALL, precision=precision) for precision in PRECISIONS),
]
FULL = {
    "checks": CHECKS,
    "gradients": [
        *(_build_job("time_gradient", 5, LARGE, precision=precision) for precision in PRECISIONS),
        *(
            _build_job("time_gradient", 3, _format_logistic_name(rows), where, precision="float64")
            for rows in (1e3, 1e5)
            for where in ("device", "cpu")
        ),
        _build_job("time_gradient", 5, LARGE, "cpu", precision="float64"),
        *(_build_job("time_gradient", 11, HUGE, precision=precision) for precision in PRECISIONS),
    ],
    "quadrature": [
        *(_build_job("time_quadrature", 3, _format_logistic_name(rows, 4)) for rows in (1e3, 1e4, 1e5, 1e6)),
        *(_build_job("time_quadrature", 7, _format_logistic_name(rows, 4), "cpu") for rows in (1e3, 1e4)),
        _build_job("time_quadrature", 16, _format_logistic_name(1e7, 4)),
    ],
    "rows": [
        _build_logdens_job(19, LARGE),
        _build_numpyro_job(29, LARGE, metric="dense"),
        _build_logdens_job(12, LARGE, precision="float32"),
        _build_logdens_job(3, _format_logistic_name(1e3), where="cpu"),
        _build_logdens_job(5, _format_logistic_name(1e3)),
        _build_numpyro_job(11, _format_logistic_name(1e3), metric="dense"),
        _build_logdens_job(12, _format_logistic_name(1e4), where="cpu"),
        _build_logdens_job(7, _format_logistic_name(1e5)),
        _build_numpyro_job(13, _format_logistic_name(1e5), metric="dense"),
        _build_numpyro_job(20, LARGE, precision="float32", metric="dense", extra=True),
        _build_logdens_job(60, HUGE, extra=True),
        _build_numpyro_job(28, LARGE, extra=True),
    ],
    "chains": [
        _build_logdens_job(5, SCHOOLS, 1024),
        _build_numpyro_job(14, SCHOOLS, 1024),
        _build_logdens_job(20, RADON, 1024),
        _build_numpyro_job(36, RADON, 1024),
        _build_logdens_job(13, RADON, 1024, "float32"),
        *(_build_logdens_job(6, SCHOOLS, chains) for chains in (4, 64, 4096)),
        *(_build_logdens_job(4, SCHOOLS, chains, where="cpu") for chains in (4, 64, 1024)),
        *(_build_numpyro_job(13, SCHOOLS, chains) for chains in (4, 64, 4096)),
        _build_numpyro_job(30, RADON, 1024, "float32", extra=True),
    ],
}
# A small job of every kind, with rough seconds for a CPU.
QUICK = {
    "checks": CHECKS,
    "gradients": [
        _build_job("time_gradient", 3, _format_logistic_name(1e3), precision=precision) for precision in PRECISIONS
    ],
    "quadrature": [_build_job("time_quadrature", 3, SMALL)],
    "rows": [
        _build_logdens_job(5, SMALL),
        _build_numpyro_job(10, SMALL),
        _build_logdens_job(5, SMALL, where="cpu", extra=True),
    ],
    "chains": [_build_logdens_job(10, SCHOOLS, 128), _build_numpyro_job(20, SCHOOLS, 128, "float32")],
}
