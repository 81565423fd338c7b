import numpy as np
import pytest

from flowrt.errors import Fail
from flowrt.pipelines.generation.sampling import Sampler
from flowrt.pipelines.generation.settings import checked_settings

CHANCES = np.array([0.1, 0.4, 0.05, 0.3, 0.15])


def draws(count, logits=None, prompt=(), **settings):
    logits = np.log(CHANCES) if logits is None else logits
    sampler = Sampler(checked_settings(settings), prompt)
    return [sampler.choose(np.array(logits, np.float32)) for _ in range(count)]


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [0, 1, 0, 0, 0]),
        ({"temperature": 1}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"temperature": 1e-300}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 4, 0, 3, 0]),
        ({"top_k": 99}, CHANCES),
        ({"top_p": 0.75}, [0, 4, 0, 3, 1.5]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3, 0]),
        ({"temperature": 0.5, "top_p": 0.75}, [0, 16, 0, 9, 0]),
    ],
)
def test_tokens_are_drawn_with_the_right_chances(settings, weights):
    shares = np.bincount(draws(2000, seed=0, **settings), minlength=5) / 2000
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=0.03)
    assert list(shares > 0) == list(np.greater(weights, 0))


def test_a_seed_repeats_its_draws():
    assert draws(50, top_k=5, seed=-3) == draws(50, top_k=5, seed=-3) != draws(50, top_k=5, seed=3)
    assert draws(50, top_k=5) != draws(50, top_k=5)


def test_penalties():
    assert draws(3, [4, 3, 2.5], prompt=[0], repetition_penalty=2) == [1, 2, 0]
    assert draws(1, [-1, -1.5], prompt=[0], repetition_penalty=2) == [1]
    assert draws(4, [4, 3], prompt=[0], presence_penalty=1.5) == [0, 1, 0, 0]
    assert draws(4, [4, 3], frequency_penalty=0.6) == [0, 0, 1, 0]


@pytest.mark.parametrize("logits", [[0, np.nan], [np.inf, 0], [-np.inf, -np.inf]])
def test_logits_that_are_not_numbers_are_an_error(logits):
    with pytest.raises(Fail, match="no token can be chosen"):
        draws(1, logits)
