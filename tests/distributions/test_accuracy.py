import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from benchmarks import exact_densities as exact

STORED = defaultdict(list)
for line in Path(__file__).with_name("density-cases.jsonl").read_text().splitlines():
    case = json.loads(line)
    STORED[case["family"], case["wrap"] and case["wrap"]["kind"], tuple(case["args"])].append(case)

# Censoring reads the same tails as truncation, so only the count's off-by-one needs fresh cases of both.
FRESH = [(name, None, tuple(family.ranges)) for name, family in exact.FAMILIES.items()]
FRESH += [(name, "Truncated", tuple(family.ranges)) for name, family in exact.FAMILIES.items() if family.tails]
FRESH += [("Poisson", "Censored", ("rate",))]


def test_all_stored_cases_are_loaded():
    assert sum(map(len, STORED.values())) == 393


def mark_key(key):
    """Censoring is one formula over the tails that truncation tests, so the default run compiles it for two bases."""
    family, wrapper, argument_names = key
    is_slow = wrapper == "Censored" and family not in ("Normal", "Poisson")
    return pytest.param(key, id=f"{family}-{wrapper}-{argument_names[-1]}", marks=[pytest.mark.slow] * is_slow)


@pytest.mark.parametrize("key", [mark_key(key) for key in dict.fromkeys([*STORED, *FRESH])])
def test_values_and_gradients_match_mpmath(key):
    rng = np.random.default_rng(0)
    count = (6 if key[1] else 20) * (key in FRESH)
    cases = STORED.get(key, []) + [exact.make_case(rng, *key[:2], extreme=number > 1) for number in range(count)]
    values, gradients = exact.compute_errors(cases, compiler_options={"xla_backend_optimization_level": 0})
    assert values.max() < 1e-9, cases[values.argmax()]
    assert gradients.max() < 1e-6, cases[gradients.argmax()]
