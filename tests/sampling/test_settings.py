import math

import orjson
import pytest
from pydantic import ValidationError

from llamasrv.sampling.settings import MAX_BIAS_CHARACTERS, MAX_BREAKERS, MAX_PROBS, RANDOM_SEED, SamplingSettings

ACCEPTED = [
    ("seed", -1, RANDOM_SEED),
    ("seed", -2, -2),
    ("seed", 2**64 - 1, 2**64 - 1),
    ("seed", 2**64, 2**63 + 2),
    ("temperature", -1, -1.0),
    ("top_k", -1, -1),
    ("top_k", 10**30, 2**31 - 1),
    ("top_k", -(10**30), 1 - 2**31),
    ("top_p", 2, 2.0),
    ("min_p", -1, -1.0),
    ("repeat_last_n", -1.0, -1),
    ("dry_base", 0, 1.75),
    ("n_probs", 10**30, MAX_PROBS),
    ("dry_sequence_breakers", '["\\n", "\\ud83d"]', ("\n", "\ufffd")),
    ("dry_sequence_breakers", [], ()),
    ("samplers", [], ()),
    ("samplers", "", ()),
    ("samplers", "kf?ypmt", ("top_k", "tfs_z", "typ_p", "top_p", "min_p", "temperature")),
    ("samplers", "top-k;temp", ("top_k", "temperature")),
    ("samplers", "xtc", ("xtc",)),
    ("samplers", ["nucleus", "novel", "typical-p", "infill", "top_p"], ("top_p", "typ_p", "infill")),
    ("logit_bias", [[5.0, 0], ["5", False]], ((5, 0.0), ("5", False))),
    ("logit_bias", {"5": -1.5, "Hi": False, "6": None, "\ud83d": 1}, ((5, -1.5), ("Hi", False), ("\ufffd", 1.0))),
]
REFUSED = {
    "temperature": ["0.5", math.nan],
    "top_k": ["many", 1.5],
    "top_p": [-0.1],
    "min_p": [1.1],
    "min_keep": [-1],
    "n_probs": [-1],
    "repeat_penalty": [-1],
    "repeat_last_n": [-2],
    "dry_penalty_last_n": [-2],
    "mirostat": [3, -1, True],
    "samplers": [7, [1], {"secret": 1}],
    "dry_sequence_breakers": ["secret", '"secret"', "[" * 10**5, [1], ["a"] * (MAX_BREAKERS + 1)],
    "logit_bias": [
        "secret",
        [1],
        [[1]],
        [[1, 2, 3]],
        [[-1, 1]],
        [[10**30, 1]],
        [[True, 1]],
        [[1, True]],
        [[1, -math.inf]],
        {"-1": 1},
        {"9" * 5000: 1},
        {"secret": "secret"},
        {"a" * (MAX_BIAS_CHARACTERS + 1): 1},
    ],
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("name", "sent", "expected"), ACCEPTED)
def test_accepted_values_survive_a_round_trip(name, sent, expected):
    settings = SamplingSettings.model_validate({name: sent})
    assert repr(getattr(settings, name)) == repr(expected)  # repr tells a bias of 0 from a ban
    for mode in ("python", "json"):
        assert repr(SamplingSettings.model_validate(settings.model_dump(mode=mode))) == repr(settings)
    assert orjson.loads(orjson.dumps(settings.reported())) == settings.reported()


@pytest.mark.parametrize("name", REFUSED)
def test_refusals_name_the_field_and_not_the_value(name):
    for sent in REFUSED[name]:
        with pytest.raises(ValidationError) as caught:
            SamplingSettings.model_validate({name: sent})
        field, *indices = caught.value.errors()[0]["loc"]
        assert field == name
        assert all(isinstance(index, int) for index in indices)
        assert "secret" not in str(caught.value)


def test_reported_shows_only_sampling_fields():
    class Request(SamplingSettings):
        prompt: str = ""

    reported = Request(temperature=0.5, logit_bias=[[3, False], [4, 0]]).reported(n_ctx=512)
    assert reported.keys() == {*SamplingSettings.model_fields, "temp"}
    assert (reported["temp"], reported["temperature"], reported["seed"]) == (0.5, 0.5, 4294967295)
    assert (reported["repeat_last_n"], reported["dry_penalty_last_n"]) == (64, 512)
    assert reported["logit_bias"] == [{"bias": None, "token": 3}, {"bias": 0.0, "token": 4}]


def test_every_field_has_a_description_for_its_flag():
    assert all(field.description for field in SamplingSettings.model_fields.values())
