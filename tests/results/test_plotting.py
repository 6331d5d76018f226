import itertools

import matplotlib.pyplot as plt
import numpy as np
import pytest

import logdens as ld

RNG = np.random.default_rng(0)
DRAWS = {
    "population_level_intercept_of_the_second_experiment_in_$US$": RNG.normal(1e6, 0.01, (4, 100)),
    "a<b & $x_$": RNG.normal(-12.3456, 0.002, (4, 100)),
    "weight": RNG.standard_cauchy((4, 100, 20)),
}
DIVERGING = np.abs(DRAWS["weight"][..., 0]) > 20
FIT = ld.Fit(DRAWS, {"diverging": DIVERGING})


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_pairs_show_every_draw_and_every_divergence():
    panel = FIT.plot_pairs(["weight[0]", "weight[3]"]).axes[1]
    points, divergences = (np.transpose(line.get_data()) for line in panel.lines)
    np.testing.assert_array_equal(points, DRAWS["weight"][..., [0, 3]].reshape(-1, 2))
    np.testing.assert_array_equal(divergences, DRAWS["weight"][DIVERGING][:, [0, 3]])
    assert panel.get_xlim()[0] < divergences[:, 0].min() < divergences[:, 0].max() < panel.get_xlim()[1]
    assert (panel.get_xlabel(), panel.get_ylabel()) == ("weight[0]", "weight[3]")


@pytest.mark.parametrize(
    ("names", "message"), [("weight", "2 to 12 scalars; got 20"), ("weight[0]", "got 1"), ("wieght", "Did you mean")]
)
def test_pairs_reject_invalid_names(names, message):
    with pytest.raises(ld.DataError, match=message):
        FIT.plot_pairs(names)


@pytest.mark.parametrize("plot", [FIT.plot, FIT.plot_pairs], ids=["plot", "plot_pairs"])
def test_labels_do_not_overlap(plot):
    figure = plot([*list(DRAWS)[:2], "weight[0]"])
    figure.canvas.draw()
    texts = []
    for panel in figure.axes:
        low, high = panel.get_xlim()
        texts += [label for label in panel.get_xticklabels() if low <= label.get_position()[0] <= high]
        texts += [panel.title, panel.xaxis.label, panel.yaxis.label, panel.xaxis.offsetText]
    for first, second in itertools.combinations([text for text in texts if text.get_text()], 2):
        assert not first.get_window_extent().overlaps(second.get_window_extent()), (first, second)


@pytest.mark.parametrize(("state_count", "bin_width"), [(2, 1), (17, 1), (100, 2)])
def test_integer_draws_have_equally_many_integers_in_each_bin(state_count, bin_width):
    states = 1900 + np.resize(np.arange(state_count), (1, 3400))
    densities, edges, _ = ld.Fit({"z": states}, chains=1).plot().axes[1].patches[0].get_data()
    np.testing.assert_allclose(densities, 1 / state_count)
    np.testing.assert_array_equal(edges, 1899.5 + np.arange(0, state_count + 1, bin_width))
