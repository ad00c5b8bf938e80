"""The sampling fields of a request: their names, defaults, ranges and spellings."""

import json
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, ValidatorFunctionWrapHandler, WrapValidator, field_validator

from llamasrv.fields import Boolean, Fields, Integer, Number, Text

RANDOM_SEED = 2**32 - 1
MAX_PROBS = 256
MAX_BREAKERS = 256
MAX_BIASES = 2**18
MAX_BIAS_CHARACTERS = 2**16

_MAX_COUNT = 2**31 - 1
_DEFAULT_DRY_BASE = 1.75
_DEFAULT_SAMPLERS = ("penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature")
_SAMPLER_BY_LETTER = dict(zip("edskypmxtfi", (*_DEFAULT_SAMPLERS, "tfs_z", "infill"), strict=True))
_SAMPLER_BY_SPELLING = {name: name for name in _SAMPLER_BY_LETTER.values()} | {
    "nucleus": "top_p",
    "temp": "temperature",
    "tfs": "tfs_z",
    "typ": "typ_p",
    "typical": "typ_p",
    "typical_p": "typ_p",
}


def _saturate(count: int) -> int:
    """No vocabulary or window is larger, and both NumPy and orjson refuse integers of unbounded width."""
    return max(-_MAX_COUNT, min(count, _MAX_COUNT))


def _token_or_text(key: object, validate: ValidatorFunctionWrapHandler) -> object:
    try:
        valid = validate(key)
    except ValueError:
        raise ValueError("a key must be a token id or text") from None
    if isinstance(valid, int) and not 0 <= valid <= _MAX_COUNT:
        raise ValueError("a token id is outside the vocabulary")
    return valid


def _number_or_ban(bias: object, validate: ValidatorFunctionWrapHandler) -> object:
    try:
        return bias if bias is False else float(validate(bias))  # the union alone would take 0 for false
    except ValueError:
        raise ValueError("a bias must be a finite number or false") from None


_Count = Annotated[Integer, AfterValidator(_saturate)]
# A failed union reports once for each member, under made-up locations. The wrappers report once, in place.
_BiasKey = Annotated[Integer | Text, WrapValidator(_token_or_text)]
_Bias = Annotated[Number | Literal[False], WrapValidator(_number_or_ban)]


class SamplingSettings(Fields):
    """A value past the end of a range that turns a sampler off is accepted, and turns it off."""

    seed: Integer = Field(RANDOM_SEED, description="seed of the random draws (-1: random)")
    temperature: Number = Field(0.8, description="divides the logits (0 or less: greedy)")
    dynatemp_range: Number = Field(0.0, description="how far entropy moves the temperature either way (0: off)")
    dynatemp_exponent: Number = Field(1.0, ge=0, description="power of the entropy in the dynamic temperature")
    top_k: _Count = Field(40, description="keep this many of the likeliest tokens (0: off)")
    top_p: Number = Field(0.95, ge=0, description="keep the likeliest tokens up to this total probability (1: off)")
    min_p: Number = Field(0.05, le=1, description="keep tokens at least this likely relative to the best (0: off)")
    typical_p: Number = Field(1.0, ge=0, description="keep the most typical tokens up to this probability (1: off)")
    tfs_z: Number = Field(1.0, ge=0, description="cut the tail past this share of the curvature (1: off)")
    top_n_sigma: Number = Field(-1.0, description="keep logits within this many deviations of the best (-1: off)")
    min_keep: _Count = Field(0, ge=0, description="fewest tokens that a probability filter may leave")
    xtc_probability: Number = Field(0.0, le=1, description="chance of excluding the top choices (0: off)")
    xtc_threshold: Number = Field(0.1, ge=0, description="probability that makes a token a top choice (over 0.5: off)")
    dry_multiplier: Number = Field(0.0, description="penalty for extending a repeated sequence (0: off)")
    dry_base: Number = Field(_DEFAULT_DRY_BASE, description="growth of the DRY penalty with each repeated token")
    dry_allowed_length: _Count = Field(2, ge=0, description="longest repeat that DRY does not penalize")
    dry_penalty_last_n: _Count = Field(-1, ge=-1, description="tokens that DRY searches (0: off, -1: the context)")
    dry_sequence_breakers: tuple[Text, ...] = Field(
        ("\n", ":", '"', "*"), max_length=MAX_BREAKERS, description="strings that end a repeat for DRY"
    )
    samplers: tuple[str, ...] = Field(_DEFAULT_SAMPLERS, description="samplers in order, as names or letters")
    repeat_penalty: Number = Field(1.0, ge=0, description="scales down the logits of recent tokens (1: off)")
    repeat_last_n: _Count = Field(64, ge=-1, description="tokens that count as recent (0: off, -1: the context)")
    presence_penalty: Number = Field(0.0, description="subtracted once from the logit of a recent token")
    frequency_penalty: Number = Field(0.0, description="subtracted for each recent use of a token")
    penalize_nl: Boolean = Field(True, description="whether the penalties apply to the newline token")
    mirostat: Integer = Field(0, ge=0, le=2, description="Mirostat version, in place of the samplers (0: off)")
    mirostat_tau: Number = Field(5.0, ge=0, description="surprise that Mirostat aims at, in bits")
    mirostat_eta: Number = Field(0.1, ge=0, description="learning rate of Mirostat")
    logit_bias: tuple[tuple[_BiasKey, _Bias], ...] = Field(
        (), max_length=MAX_BIASES, fail_fast=True, description="added to the logits of token ids or text (false: ban)"
    )
    ignore_eos: Boolean = Field(False, description="ban every token that ends generation")
    n_probs: Integer = Field(0, ge=0, description=f"likeliest tokens to report at each step (at most {MAX_PROBS})")
    post_sampling_probs: Boolean = Field(False, description="report probabilities as they are after the samplers")

    @field_validator("seed")
    @classmethod
    def _fit_seed(cls, seed: int) -> int:
        if seed == -1:
            return RANDOM_SEED
        # An odd modulus lets every bit count, and the offset keeps the result clear of RANDOM_SEED.
        return seed if -(2**63) <= seed < 2**64 else 2**63 + seed % (2**63 - 1)

    @field_validator("dry_base")
    @classmethod
    def _default_small_base(cls, base: float) -> float:
        return base if base >= 1 else _DEFAULT_DRY_BASE

    @field_validator("n_probs")
    @classmethod
    def _cap_probs(cls, count: int) -> int:
        return min(count, MAX_PROBS)

    @field_validator("dry_sequence_breakers", mode="before")
    @classmethod
    def _parse_breakers(cls, breakers: object) -> object:
        try:
            return json.loads(breakers) if isinstance(breakers, str) else breakers
        except (ValueError, RecursionError):
            raise ValueError("must be a list of strings, or the JSON text of one") from None

    @field_validator("samplers", mode="before")
    @classmethod
    def _name_samplers(cls, samplers: object) -> object:
        if isinstance(samplers, str):
            if ";" in samplers or _sampler_named(samplers):
                samplers = samplers.split(";")
            else:
                samplers = [_SAMPLER_BY_LETTER.get(letter, "") for letter in dict.fromkeys(samplers)]
        if not isinstance(samplers, list | tuple) or not all(isinstance(name, str) for name in samplers):
            raise ValueError("must be a list of names or a string of letters")
        return tuple(dict.fromkeys(filter(None, map(_sampler_named, dict.fromkeys(samplers)))))

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _pair_biases(cls, biases: object) -> object:
        if not isinstance(biases, dict):
            return biases
        return (
            (int(key) if re.fullmatch(r"-?[0-9]+", str(key)) else key, bias)
            for key, bias in biases.items()
            if bias is not None
        )

    @field_validator("logit_bias")
    @classmethod
    def _limit_bias_text(cls, biases: tuple[tuple[int | str, float], ...]) -> object:
        if sum(len(key) for key, _ in biases if isinstance(key, str)) > MAX_BIAS_CHARACTERS:
            raise ValueError(f"text keys may total at most {MAX_BIAS_CHARACTERS} characters")
        return biases

    def reported(self, n_ctx: int = -1) -> dict[str, Any]:
        """The sampling part of `generation_settings`. A ban shows as a null bias, and a window of -1 as `n_ctx`."""
        return {name: getattr(self, name) for name in SamplingSettings.model_fields} | {
            "temp": self.temperature,
            "repeat_last_n": n_ctx if self.repeat_last_n == -1 else self.repeat_last_n,
            "dry_penalty_last_n": n_ctx if self.dry_penalty_last_n == -1 else self.dry_penalty_last_n,
            "samplers": list(self.samplers),
            "dry_sequence_breakers": list(self.dry_sequence_breakers),
            "logit_bias": [{"bias": None if bias is False else bias, "token": key} for key, bias in self.logit_bias],
        }


def _sampler_named(spelling: str) -> str | None:
    return _SAMPLER_BY_SPELLING.get(spelling.replace("-", "_"))
