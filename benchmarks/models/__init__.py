"""Each model of `benchmarks.suite` under one name in every language, as a user of that language would write it."""
