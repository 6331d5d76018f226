"""Vowel duration before voiced and voiceless stops: crossed speaker and item effects, with correlated slopes."""

import numpy as np

import logdens as ld

# Simulated data: 20 speakers each read 16 words, and voicing lengthens the vowel by 0.25 log units.
rng = np.random.default_rng(1)
speaker, item = np.divmod(np.arange(20 * 16), 16)
voiced = item % 2 - 0.5
by_speaker = rng.multivariate_normal([0, 0], [[0.04, 0.01], [0.01, 0.01]], 20)
log_duration = 4.8 + by_speaker[speaker, 0] + (0.25 + by_speaker[speaker, 1]) * voiced + rng.normal(0, 0.05, 16)[item]
table = {
    "speaker": [f"S{number:02}" for number in speaker],
    "item": [f"word{number:02}" for number in item],
    "voiced": voiced,
    "duration": np.exp(rng.normal(log_duration, 0.15)),
}


def build_speaker_prior(speaker_sd, speaker_factor):
    return ld.MultivariateNormal(np.zeros(2), scale_tril=speaker_sd[:, None] * speaker_factor).expand(["speaker"])


def build_duration_distribution(intercept, voicing, speaker_effect, item_effect, noise, speaker, item, voiced):
    slope = voicing + speaker_effect[speaker, 1]
    return ld.LogNormal(intercept + speaker_effect[speaker, 0] + item_effect[item] + slope * voiced, noise)


model = (
    ld.prior(intercept=ld.Normal(5, 1), voicing=ld.Normal(0, 0.5), noise=ld.HalfNormal(0.5))
    + ld.prior(speaker_sd=ld.HalfNormal(0.5).expand([2]), speaker_factor=ld.LKJCholesky(2, 2.0))
    + ld.prior(speaker_effect=build_speaker_prior)
    + ld.prior(item_sd=ld.HalfNormal(0.5), item_effect=lambda item_sd: ld.Normal(0, item_sd).expand(["item"]))
    + ld.derived(correlation=lambda speaker_factor: speaker_factor[1, 0])
    + ld.likelihood(duration=build_duration_distribution)
)
kernel = model.given(table)  # A pandas or polars frame works alike.

fit = ld.sample(kernel, seed=0)
print(kernel, fit.summary(["intercept", "voicing", "noise", "speaker_sd", "item_sd", "correlation"]), sep="\n\n")
low, high = np.quantile(100 * np.expm1(fit["voicing"]), [0.05, 0.95])
print(f"\nVoicing lengthens the vowel by {low:.0f}% to {high:.0f}% (90% interval; simulated at 28%).")
