import pytest

from llamasrv.errors import ModelError
from llamasrv.hub.pre_tokenizers import name_pre_tokenizer

BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}
WORDS = BYTES | {"use_regex": True}
DIGITS = {"type": "Digits", "individual_digits": True}
LLAMA = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def splits(*patterns):
    return [{"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"} for pattern in patterns]


STEPS = {
    "gpt-2": [WORDS],
    "smollm": [DIGITS, WORDS],
    "llama-bpe": [*splits(LLAMA), BYTES],
    "qwen2": [*splits(LLAMA.replace("{1,3}", "")), BYTES],
    "tekken": [*splits(TEKKEN), BYTES],
    "deepseek-coder": [*splits("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一]+"), DIGITS, BYTES],
    "deepseek-llm": [*splits("[\r\n]", r"\s?[A-Za-zµÀ-Ö]+", r"\s?[!-/:-~！-／]+", r"\s+$", "[一-龥]+"), DIGITS, BYTES],
}


@pytest.mark.parametrize("name", STEPS)
def test_known_splits_are_named(name):
    assert name_pre_tokenizer(STEPS[name], []) == name


def test_starcoder_is_known_by_its_markers():
    assert name_pre_tokenizer([DIGITS, WORDS], ["<fim_prefix>"]) == "starcoder"


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ([BYTES], "splits by nothing"),
        ([*splits(LLAMA), WORDS], " then "),
        ([*splits(LLAMA.replace("{1,3}", "{1,2}")), BYTES], "{1,2}"),
        ([{"type": "Punctuation"}, WORDS], "Punctuation"),
        ([WORDS | {"add_prefix_space": True}], "add_prefix_space"),
    ],
)
def test_a_near_miss_is_refused(steps, cause):
    with pytest.raises(ModelError) as caught:
        name_pre_tokenizer(steps, [])
    assert cause in str(caught.value)
