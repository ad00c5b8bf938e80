"""Each sampler against its definition."""

import math

import numpy as np
import pytest

PROBABILITIES = np.array([0.1, 0.4, 0.05, 0.25, 0.2])
LOGITS = np.log(PROBABILITIES)


def shares(weights):
    return pytest.approx(np.divide(weights, np.sum(weights)), abs=1e-6)


@pytest.mark.parametrize(
    ("fields", "survivors"),
    [
        ({"top_k": 2}, [1, 3]),
        ({"top_k": 9}, [0, 1, 2, 3, 4]),
        ({"top_p": 0}, [1]),
        ({"top_p": 0.64}, [1, 3]),
        ({"top_p": 0.66}, [1, 3, 4]),
        ({"top_p": 0.1, "min_keep": 4}, [0, 1, 3, 4]),
        ({"min_p": 0.3}, [1, 3, 4]),
        ({"min_p": 1}, [1]),
        ({"min_p": 1, "min_keep": 2}, [1, 3]),
        # The entropy is 1.415, and the surprises are 2.30, 0.92, 3.00, 1.39 and 1.61.
        ({"typical_p": 0.2}, [3]),
        ({"typical_p": 0.4}, [3, 4]),
        ({"typical_p": 0.2, "min_keep": 3}, [1, 3, 4]),
        # The second differences are 0.1, 0.05 and 0.05.
        ({"tfs_z": 0.1}, [1]),
        ({"tfs_z": 0.8}, [1, 3]),
        ({"tfs_z": 0.8, "min_keep": 3}, [0, 1, 2, 3, 4]),
        # The deviation is 0.730, and the gaps are 1.39, 0, 2.08, 0.47 and 0.69.
        ({"top_n_sigma": 0.9}, [1, 3]),
        ({"top_n_sigma": 2}, [0, 1, 3, 4]),
        ({"xtc_probability": 1, "xtc_threshold": 0.15}, [0, 2, 4]),
        ({"xtc_probability": 1, "xtc_threshold": 0.3}, [0, 1, 2, 3, 4]),
        ({"xtc_probability": 1, "xtc_threshold": 0.15, "min_keep": 4}, [0, 1, 2, 3, 4]),
        ({"top_k": 3, "top_p": 0.7}, [1, 3]),
        ({"top_k": 3, "top_p": 0.7, "samplers": "pk"}, [1, 3, 4]),
        ({"top_k": 1, "tfs_z": 0, "temperature": 9, "samplers": []}, [0, 1, 2, 3, 4]),
        ({"temperature": 0, "typical_p": 0.2, "xtc_probability": 1, "dynatemp_range": 1, "mirostat": 2}, [1]),
        ({"temperature": -1, "samplers": []}, [1]),
        # At most 2.2 bits of surprise: a probability of 0.218.
        ({"mirostat": 2, "mirostat_tau": 1.1, "top_k": 1}, [1, 3]),
        ({"mirostat": 2, "mirostat_tau": 0}, [1]),
        ({"logit_bias": [[1, False]], "top_k": 2}, [3, 4]),
        ({"ignore_eos": True, "end_tokens": [1, 3], "logit_bias": [[1, 99]]}, [0, 2, 4]),
    ],
    ids=str,
)
def test_survivors_keep_their_proportions(after, fields, survivors):
    assert after(LOGITS, **fields) == shares(PROBABILITIES * np.isin(range(5), survivors))


@pytest.mark.parametrize(
    ("fields", "survivors"), [({"temperature": 0}, [1]), ({"top_k": 2}, [1, 2]), ({"top_p": 0.5}, [1, 2])]
)
def test_ties_go_to_the_lowest_id(after, fields, survivors):
    assert after([0, 3, 3, 0, 3], **fields).nonzero()[0].tolist() == survivors


def test_top_p_over_a_vocabulary_equals_a_full_sort(after):
    logits = np.random.default_rng(0).normal(0, 2, 250).astype(np.float32)
    order = np.argsort(-logits)
    cumulative = np.cumsum(np.exp(logits[order], dtype=float))
    for mass in (0.3, 0.9, 0.999):
        count = np.count_nonzero(cumulative < mass * cumulative[-1]) + 1
        assert set(after(logits, top_p=mass).nonzero()[0]) == set(order[:count])


def test_temperature(after):
    assert after(LOGITS, temperature=0.5) == shares(PROBABILITIES**2)


def test_dynamic_temperature(after):
    evenness = -(PROBABILITIES * LOGITS).sum() / math.log(5)
    assert after(LOGITS, dynatemp_range=0.5, dynatemp_exponent=2) == shares(PROBABILITIES ** (1 / (0.5 + evenness**2)))
    assert after(LOGITS, dynatemp_range=2) == shares(PROBABILITIES ** (1 / (3 * evenness)))


def test_biases_add_up_and_text_biases_each_of_its_tokens(after):
    biased = after([0, 0, 0], [b"a", b"b", b"c"], logit_bias=[["ab", 1], [1, 0.5], [2, 0]])
    assert biased == shares(np.exp([1, 1.5, 0]))


@pytest.mark.parametrize(
    ("fields", "scores"),
    [
        ({"repeat_penalty": 2}, [1, -2, 0.5, 1]),
        ({"presence_penalty": 0.5, "frequency_penalty": 0.25}, [1, -1.75, 0.25, 1]),
        ({"repeat_penalty": 2, "repeat_last_n": 2}, [1, -1, 0.5, 1]),
        ({"repeat_penalty": 2, "repeat_last_n": -1, "n_ctx": 1}, [1, -1, 1, 1]),
        ({"repeat_penalty": 2, "repeat_last_n": 4, "n_ctx": 1}, [1, -2, 0.5, 1]),
        ({"repeat_penalty": 2, "repeat_last_n": 0}, [2, -1, 1, 1]),
        ({"repeat_penalty": 2, "penalize_nl": False}, [1, -2, 1, 1]),
        ({"repeat_penalty": 2, "logit_bias": [[1, 3]]}, [1, 1, 0.5, 1]),
    ],
    ids=str,
)
def test_penalties(after, fields, scores):
    assert after([2, -1, 1, 1], [b"a", b"b", b"\n", b"c"], prompt=[0, 1, 2, 0], **fields) == shares(np.exp(scores))


@pytest.mark.parametrize(
    ("text", "fields", "penalties"),
    [
        ("abcdab", {}, {"c": 1}),
        ("abcdabc", {}, {"d": 2}),
        ("abcdbcaabc", {}, {"d": 2, "a": 1}),
        ("abcdabc", {"dry_allowed_length": 4}, {}),
        ("abcdabc", {"dry_penalty_last_n": 6}, {"d": 1}),
        ("abcdabc", {"n_ctx": 5}, {}),
        ("a:bcda:bc", {}, {"d": 1}),
        ("a:bcda:bc", {"dry_sequence_breakers": [""]}, {"d": 4}),
        ("abcdaabcd", {"dry_sequence_breakers": ["ab"]}, {"a": 1}),
        ("ab:ab", {}, {}),
    ],
)
def test_dry(after, text, fields, penalties):
    letters = "abcd:"
    pieces, prompt = [letter.encode() for letter in letters], [letters.index(letter) for letter in text]
    penalized = after([0] * 5, pieces, prompt=prompt, dry_multiplier=1, dry_base=2, **fields)
    assert penalized == shares(np.exp([-penalties.get(letter, 0) for letter in letters]))


def test_dry_equals_a_search_of_every_ending(after):
    for prompt in np.random.default_rng(0).choice(3, (40, 30), p=[0.7, 0.2, 0.1]).tolist():
        penalties = np.zeros(3)
        for end in range(1, 30):
            for length in range(2, end + 1):
                if prompt[end - length : end] == prompt[-length:]:
                    penalties[prompt[end]] = max(penalties[prompt[end]], 1.1 ** (length - 2))
        assert after([0, 0, 0], prompt=prompt, dry_multiplier=1, dry_base=1.1) == shares(np.exp(-penalties))


def test_mirostat_1_keeps_as_many_as_zipfs_law_gives(after):
    count = (0.5 * 2**6 / (1 - 200**-0.5)) ** (1 / 1.5)
    assert np.count_nonzero(after(-1.5 * np.log(np.arange(1, 201)), mirostat=1, mirostat_tau=3)) == int(count)


@pytest.mark.parametrize("version", [1, 2])
def test_mirostat_holds_the_surprise_at_its_target(make_sampler, version):
    sampler = make_sampler(1000, mirostat=version, mirostat_tau=3, temperature=1, n_probs=1)
    logits = -1.1 * np.log(np.arange(1, 1001, dtype=np.float32))
    assert np.mean([-math.log2(sampler.sample(logits).prob) for _ in range(600)]) == pytest.approx(3, abs=0.1)


@pytest.mark.parametrize(
    ("probabilities", "fields", "survivors"),
    [
        ([0.1, 0.5, 0.1, 0.1, 0.1, 0.05, 0.05], {}, [0]),  # the end is likely enough
        ([0.01, 0.19, 0.18, 0.17, 0.15, 0.15, 0.15], {}, [0, 1]),  # "f" and "fo" are one confident guess
        ([0.01, 0.4, 0.02, 0.32, 0.21, 0.02, 0.02], {}, [0, 1, 3]),  # 0.21 is confident, but under a fair share
        ([0.01, 0.08, 0.11, 0.19, 0.19, 0.19, 0.19], {"top_k": 7}, [0]),  # nothing is confident
        ([0.01, 0.08, 0.11, 0.19, 0.19, 0.19, 0.19], {"ignore_eos": True, "logit_bias": [[3, 0.01]]}, [3]),
    ],
)
def test_infill(after, probabilities, fields, survivors):
    pieces = [b"", b"f", b"fo", b"x", b"y", b"z", b"w", b"v"]
    logits = np.log([*probabilities, 0.04 if fields else 1e-9])
    assert after(logits, pieces, end_tokens=[0], samplers="ki", **fields).nonzero()[0].tolist() == survivors
