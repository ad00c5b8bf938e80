"""Recognizes a tokenizer.json's way of splitting text. GGUF stores only a name for it."""

from typing import Any

from llamasrv.errors import ModelError

Step = dict[str, Any]

_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_WORD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_MARKS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN_WORD = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_TEKKEN_MARKS = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"

# The patterns that are applied in turn. One that ends in … is known by its start: it goes on to list whole scripts.
_SPLITS = {
    "gpt-2": [_GPT2_WORDS],
    "smollm": [_DIGIT, _GPT2_WORDS],
    "llama-bpe": [f"{_WORD}|{_DIGIT}{{1,3}}|{_MARKS}|{_SPACES}"],
    "qwen2": [f"{_WORD}|{_DIGIT}|{_MARKS}|{_SPACES}"],
    "tekken": [f"{_TEKKEN_WORD}|{_DIGIT}|{_TEKKEN_MARKS}|{_SPACES}"],
    "deepseek-llm": [r"[\r\n]", r"\s?[A-Za-zµ…", r"\s?[!-/:-~…", r"\s+$", "[一-龥…", _DIGIT],
    "deepseek-coder": [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥…", _DIGIT],
}


def name_pre_tokenizer(steps: list[Step], tokens: list[str]) -> str:
    patterns = [pattern for step in steps for pattern in _patterns(step)]
    for name, known in _SPLITS.items():
        if len(patterns) == len(known) and all(map(_matches, patterns, known)):
            # These two split alike; only StarCoder's vocabulary has infill markers.
            return "starcoder" if name == "smollm" and "<fim_prefix>" in tokens else name
    raise ModelError(f"the pre-tokenizer is not supported: it splits by {' then '.join(patterns) or 'nothing':.200}")


def _patterns(step: Step) -> list[str]:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": True}:
            raise ModelError("a byte-level pre-tokenizer with add_prefix_space is not supported")
        case {"type": "ByteLevel"}:
            return [_GPT2_WORDS] if step.get("use_regex", True) else []
        case {"type": "Digits", "individual_digits": True}:
            return [_DIGIT]
        case {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": str(pattern)}}:
            return [pattern.replace("\r", r"\r").replace("\n", r"\n")]
    raise ModelError(f"the pre-tokenizer step {step!s:.200} is not supported")


def _matches(pattern: str, known: str) -> bool:
    return pattern.startswith(known[:-1]) if known.endswith("…") else pattern == known
