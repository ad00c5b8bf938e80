"""Draws that ask about a few tokens, against those that have the whole mask."""

import numpy as np
import pytest

from llamasrv.errors import ApiError

SIZE = 600


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0},
        {"temperature": 9, "top_p": 0.6, "min_p": 0.01},
        {"temperature": 9, "top_p": 1, "min_p": 0.3},
        {"temperature": 9, "top_p": 0, "top_k": 3},
        {"temperature": 9, "min_p": 0, "top_k": 9, "logit_bias": [[token, False] for token in range(99)]},
        {"temperature": 0, "repeat_penalty": 3, "dry_multiplier": 0.8},
        {
            "temperature": 9,
            "top_k": 5,
            "frequency_penalty": 1,
            "n_probs": 9,
            "logit_bias": [[n, -4] for n in range(99)],
        },
        {"typical_p": 0.5, "xtc_probability": 0.5, "n_probs": 40},
    ],
    ids=lambda fields: str(fields)[:60],
)
def test_checks_draw_what_the_mask_would(make_sampler, fields):
    checking, masking, rng = make_sampler(SIZE, **fields), make_sampler(SIZE, **fields), np.random.default_rng(0)
    favourites, needed_mask = rng.normal(0, 1, SIZE), []
    assert checking.can_check
    for _ in range(400):
        logits = (np.round(4 * rng.normal(favourites, 0.5)) / rng.choice([1, 2, 4])).astype(np.float32)
        mask, answers = rng.random(SIZE) < rng.choice([0.005, 0.1, 0.5, 1]), iter(range(rng.choice([4, 999, 999])))
        mask[-1] = True
        draw = checking.sample_checked(logits, lambda token: None if next(answers, None) is None else mask[token])  # noqa: B023
        needed_mask.append(draw is None)
        assert (draw or checking.sample(logits, mask)) == masking.sample(logits, mask)
    assert 0 < np.mean(needed_mask) < 0.8


def test_a_clear_favourite_takes_one_check(make_sampler):
    logits, asked = np.zeros(SIZE, np.float32), []
    logits[[7, 8]] = 9, 20
    assert make_sampler(SIZE).sample_checked(logits, lambda token: asked.append(token) or token != 8).token == 7
    assert asked == [8, 7]


@pytest.mark.parametrize(
    "fields",
    [
        {"top_k": 0},
        {"mirostat": 2},
        {"repeat_penalty": 0.5},
        {"logit_bias": [[1, 1]]},
        {"samplers": ["top_k", "infill"]},
    ],
    ids=str,
)
def test_samplers_that_see_past_the_likeliest_need_the_mask(make_sampler, fields):
    assert not make_sampler(SIZE, **fields).can_check


def test_logits_that_are_not_finite_are_refused(make_sampler):
    with pytest.raises(ApiError, match="NaN"):
        make_sampler(2).sample_checked(np.array([1, np.nan], np.float32), lambda token: True)
