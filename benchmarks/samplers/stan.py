"""Stan through CmdStanPy: a process per chain, with stanc's optimizations on and range checks off.

Executables are kept between runs, each with the CPU seconds that its compilation took.
`python -m benchmarks.samplers.stan` builds them all ahead of a run.
"""

import csv
import functools
import hashlib
import os
import tempfile
from pathlib import Path
from typing import ClassVar

import cmdstanpy

from benchmarks.measure import ROOT
from benchmarks.samplers import CHAINS, DRAWS, WARMUP, Sampler, SamplerRun

PROGRAMS = ROOT / "benchmarks" / "models" / "stan"
OPTIONS = {
    "stanc_options": {"O1": True},
    "cpp_options": {"STAN_NO_RANGE_CHECKS": "true", "PRECOMPILED_HEADERS": "true"},
}
# A profile counts gradients; saving the warm-up to count them would double what Stan writes and reads.
COUNTER = 'model {\n  profile("gradients") { target += 0; }'

try:
    CMDSTAN = cmdstanpy.cmdstan_path()
except ValueError as error:
    raise ModuleNotFoundError(str(error), name="CmdStan") from error
cmdstanpy.disable_logging()
# A conda environment's flags come last and end in -O2, which would undo CmdStan's own -O3.
os.environ["CPPFLAGS"] = os.environ.get("CPPFLAGS", "") + " -O3"


def build_executable(model: str) -> tuple[cmdstanpy.CmdStanModel, float]:
    """A model's executable, and the CPU seconds of its compilation, which uses one core."""
    program = (PROGRAMS / f"{model}.stan").read_text().replace("model {", COUNTER)
    digest = hashlib.sha256(repr((program, OPTIONS, CMDSTAN, cmdstanpy.cmdstan_version())).encode()).hexdigest()
    source = ROOT / "build" / "stan" / f"{model}_{digest[:12]}.stan"
    receipt = source.with_suffix(".seconds")
    if not receipt.exists():
        source.parent.mkdir(parents=True, exist_ok=True)
        source.write_text(program)
        before = sum(os.times()[:4])
        cmdstanpy.compile_stan_file(source, force=True, **OPTIONS)
        receipt.write_text(str(sum(os.times()[:4]) - before))
    return cmdstanpy.CmdStanModel(exe_file=source.with_suffix("")), float(receipt.read_text())


class Adapter(Sampler):
    versions: ClassVar = {"cmdstan": ".".join(map(str, cmdstanpy.cmdstan_version() or ["unknown"]))}

    def compile_model(self, metric):
        compiled, seconds = build_executable(self.model)
        data_file = os.path.join(self.scratch_directory, "data.json")
        from_one = {name: value + 1 if name == "group" else value for name, value in self.data.items()}
        cmdstanpy.write_stan_json(data_file, from_one)
        self.sample = functools.partial(
            compiled.sample,
            data_file,
            metric={"diagonal": "diag_e", "dense": "dense_e"}[metric],
            chains=CHAINS,
            parallel_chains=CHAINS,
            iter_warmup=WARMUP,
            iter_sampling=DRAWS,
            show_progress=False,
            save_profile=True,
        )
        return seconds

    def run_sampler(self, seed, timeout):
        fit = self.sample(seed=seed, timeout=timeout, output_dir=tempfile.mkdtemp(dir=self.scratch_directory))
        fit.draws()
        return fit

    def collect_run(self, fit):
        draws = {name: value.reshape(CHAINS, DRAWS, *value.shape[1:]) for name, value in fit.stan_variables().items()}
        profiles = (csv.DictReader(Path(path).read_text().splitlines()) for path in fit.profile_files)
        gradients = sum(int(row["autodiff_calls"]) for profile in profiles for row in profile)
        return SamplerRun(draws, gradients, int(fit.divergences.sum()))


if __name__ == "__main__":
    for path in sorted(PROGRAMS.iterdir()):
        print(f"{path.stem}: {build_executable(path.stem)[1]:.1f} s", flush=True)
