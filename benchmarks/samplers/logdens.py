"""logdens at its defaults. It compiles inside its first call, so `compile_model` is that whole call."""

from benchmarks.models import in_logdens
from benchmarks.samplers import CHAINS, DRAWS, Sampler, SamplerRun
from logdens import sample

# No warm run has this seed.
FIRST_SEED = 1000


class Adapter(Sampler):
    def compile_model(self, metric):
        self.kernel = in_logdens.build_kernel(self.model, self.data)
        self.run_sampler(FIRST_SEED, None)
        self.rebind_data()

    def rebind_data(self):
        """Discard what logdens keeps with bound data, such as modes and maps, so that every fit pays for them."""
        self.kernel = self.kernel.given(self.kernel.data)
        self.kernel.unconstrained()

    def run_sampler(self, seed, timeout):
        return sample(self.kernel, seed=seed, chains=CHAINS, draws=DRAWS, progress=False)

    def collect_run(self, fit):
        self.rebind_data()
        draws = {name: fit[name] for name in fit}
        return SamplerRun(draws, int(fit.gradient_calls), int(fit.stats["diverging"].sum()), fit.ok)
