import numpy as np
import pytest
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score

from proberoute.lab.evaluation import frontier
from proberoute.lab.evaluation.baselines import length_prediction, tfidf_prediction
from proberoute.learn.fitting import metrics
from proberoute.learn.fitting.bootstrap import Bootstrap, Figure, figure
from proberoute.router.policies import Forecast
from proberoute.router.promise import Evidence
from tests.probes.planted import examples_of


def over(prompts, draws=20):
    return Bootstrap.over(np.arange(prompts), draws)


def evidence_of(p_success, score, costs, familiar=True):
    cost_usd = np.broadcast_to(np.array(costs, float), np.shape(score))
    familiar = np.broadcast_to(familiar, len(score))
    forecast = Forecast(
        np.array(p_success, float), cost_usd, cost_usd, cost_usd >= 0, familiar, len(costs) - 1
    )
    return Evidence(forecast, np.array(score, float), cost_usd)


@pytest.mark.parametrize("seed", range(5))
def test_each_draw_matches_the_libraries_on_that_resample_ties_included(seed):
    random = np.random.default_rng(seed)
    predicted = random.random(80).round(1)
    score = random.binomial(4, predicted) / 4
    bootstrap = over(80, draws=4)
    for draw, counts in enumerate(bootstrap.counts.T):
        p, s = (values.repeat(counts.astype(int)) for values in (predicted, score))
        bins = np.minimum(p * 10, 9).astype(int)
        expected = {
            metrics.auroc: roc_auc_score(s >= 0.5, p),
            metrics.spearman: spearmanr(p, s).statistic,
            metrics.brier: np.mean((p - s) ** 2),
            metrics.ece: sum(abs((p - s)[bins == at].sum()) for at in range(10)) / len(p),
        }
        for statistic, value in expected.items():
            assert statistic(predicted, score, bootstrap)[draw] == pytest.approx(value), statistic


def test_apgr_is_the_area_under_the_share_of_the_gap_recovered():
    random = np.random.default_rng(0)
    gain = random.choice([-1.0, 0, 1], 200, p=[0.1, 0.5, 0.4])
    predicted = gain + random.normal(size=200)
    recovered = np.append(0, gain[np.argsort(-predicted)].cumsum()) / gain.sum()
    assert metrics.apgr(predicted, gain, over(200))[0] == pytest.approx(np.trapezoid(recovered, dx=1 / 200))
    assert metrics.apgr(np.zeros(200), gain, over(200))[0] == pytest.approx(0.5)


def test_a_model_that_is_always_right_has_no_auroc_or_spearman():
    for statistic in (metrics.auroc, metrics.spearman):
        assert figure(statistic(np.linspace(0, 1, 50), np.ones(50), over(50))) is None


def test_intervals_cover_the_truth_95_times_in_100():
    values = np.random.default_rng(0).random((300, 1000)) < 0.3
    found = [figure(draws) for draws in over(300, draws=1000).mean(values).T]
    assert 0.92 < np.mean([each.low <= 0.3 <= each.high for each in found]) < 0.975


def test_repeating_prompts_does_not_narrow_an_interval():
    values = np.random.default_rng(0).random(100)
    repeated = Bootstrap.over(np.arange(100).repeat(10), 200).mean(values.repeat(10))
    assert figure(repeated) == figure(over(100, 200).mean(values))


def test_a_paired_difference_cancels_what_both_sides_share():
    values, bootstrap = np.random.default_rng(0).random(100), over(100)
    assert figure(bootstrap.mean(values + 0.01) - bootstrap.mean(values)) == Figure(0.01, 0.01, 0.01)


def test_frontiers_reach_the_savings_worked_out_by_hand():
    # The cheap model, at a tenth of the price, gets the 60 prompts that it is rated highest on.
    ease = np.linspace(0.9, 0.1, 100)
    score = np.column_stack([np.arange(100) < 60, np.ones(100)])
    evidence = evidence_of(np.column_stack([ease, np.full(100, 0.95)]), score, [1, 10])
    for trace in (frontier.utility_frontier, frontier.cascade_frontier, frontier.oracle_frontier):
        assert trace(evidence, over(100)).hindsight_saving(0)[0] == pytest.approx(0.54, abs=0.01), trace
    assert frontier.utility_frontier(evidence, over(100)).hindsight_saving(0.1)[0] == pytest.approx(
        0.63, abs=0.01
    )
    blind = frontier.blind_frontier(evidence, over(100, 0))
    assert blind.hindsight_saving(0.1)[0] == pytest.approx(0.225)
    assert blind.accuracy_at(np.array([5.5]))[0] == pytest.approx(0.8)


def test_a_blind_mix_skips_a_poor_buy_and_never_pays_more_for_less():
    score = np.tile([0.5, 0.55, 0.9, 0.7], (10, 1))
    blind = frontier.blind_frontier(evidence_of(score, score, [1, 3, 5, 10]), over(10, 0))
    assert [blind.accuracy_at(np.array([bill]))[0] for bill in (3, 8)] == pytest.approx([0.7, 0.9])


def test_a_dial_that_starts_past_the_limit_is_mixed_with_the_reference():
    evidence = evidence_of(np.tile([0.9, 0.8], (10, 1)), np.tile([0.96, 1], (10, 1)), [1, 10])
    assert frontier.utility_frontier(evidence, over(10)).hindsight_saving(0.01)[0] == pytest.approx(0.9 / 4)


def test_unfamiliar_prompts_save_nothing_on_the_probes_frontier():
    evidence = evidence_of(np.ones((100, 2)), np.ones((100, 2)), [1, 10], familiar=np.arange(100) < 50)
    assert frontier.utility_frontier(evidence, over(100)).hindsight_saving(0)[0] == pytest.approx(0.45)
    assert frontier.oracle_frontier(evidence, over(100)).hindsight_saving(0)[0] == pytest.approx(0.9)


@pytest.mark.parametrize("predict", [tfidf_prediction, length_prediction])
@pytest.mark.parametrize("words", [("easy", "much harder"), ("简单", "非常困难的问题")])
def test_a_baseline_learns_success_and_length_for_new_prompts(predict, words):
    texts = [f"{words[number % 2]} {number:04d}" for number in range(220)]
    score = [[1 - number % 2, 1] for number in range(200)]
    lengths = [[20 + 180 * (number % 2)] * 2 for number in range(200)]
    guess = predict(examples_of(["cheap", "strong"], texts[:200], score, lengths), texts[200:])
    assert guess.p_success[::2, 0].min() > 0.8 > 0.2 > guess.p_success[1::2, 0].max()
    assert guess.output_tokens[::2].max() < 50 < 150 < guess.output_tokens[1::2].min()


def test_tfidf_cannot_recite_the_labels_of_its_training_prompts():
    random = np.random.default_rng(0)
    texts = [" ".join(map(str, words)) for words in random.integers(5000, size=(600, 12))]
    score = random.integers(2, size=(600, 2))
    guess = tfidf_prediction(examples_of(["a", "b"], texts, score, np.ones((600, 2))), texts)
    assert roc_auc_score(score.ravel(), guess.p_success.ravel()) < 0.56
