"""nutpie on PyMC models compiled by Numba. The clock stops at its raw trace, before the conversion to ArviZ."""

import functools
from typing import ClassVar

import numba  # noqa: F401  (nutpie would import it inside the timed compilation)
import numpy as np
import nutpie
import pyarrow
import pymc as pm

from benchmarks.models import in_pymc
from benchmarks.models.hierarchical_peers import write_model
from benchmarks.models.pymc_writer import PyMCWriter
from benchmarks.samplers import CHAINS, DRAWS, Sampler, SamplerRun


class Adapter(Sampler):
    versions: ClassVar = {"nutpie": nutpie.__version__, "pymc": pm.__version__}

    @functools.cached_property
    def compiled(self):
        with pm.Model() as model:
            if self.form:
                write_model(PyMCWriter, self.model, self.form, **self.data)
            else:
                getattr(in_pymc, self.model)(**self.data)
        self.shapes = {variable.name: variable.type.shape for variable in model.free_RVs}
        self.shapes |= {variable.name: self.data["shapes"][variable.name] for variable in model.deterministics}
        return nutpie.compile_pymc_model(model, freeze_model=True)

    def compile_model(self, metric):
        adaptation = {"diagonal": "diag", "low-rank": "low_rank"}[metric]
        self.sample = functools.partial(nutpie.sample, self.compiled, adaptation=adaptation, return_raw_trace=True)

    def run_sampler(self, seed, timeout):
        return self.sample(seed=seed, chains=CHAINS, cores=CHAINS, draws=DRAWS, progress_bar=False)

    def collect_run(self, trace):
        def stack_column(batches, name):
            columns = (pyarrow.array(batch.column(name)) for batch in batches)
            flat = (column.flatten() if pyarrow.types.is_nested(column.type) else column for column in columns)
            return np.stack([column.to_numpy(zero_copy_only=False) for column in flat])

        values, stats = trace.get_arrow_trace()
        draws = {name: stack_column(values, name).reshape(CHAINS, -1, *shape) for name, shape in self.shapes.items()}
        draws = self.restore_parameters({name: value[:, -DRAWS:] for name, value in draws.items()})
        return SamplerRun(
            draws, int(stack_column(stats, "n_steps").sum()), int(stack_column(stats, "diverging")[:, -DRAWS:].sum())
        )
