import json
import math

import pytest

from tests.support.client import byte_tokens, saying
from tests.support.models import BOS, EOS


def test_an_answer_has_the_fields_of_both_protocols(server):
    answer = server.complete("the rain", cache_prompt=False, slot_id=2, **saying("hi\n!"))
    length, timings, settings = (
        len(server.tokenize("the rain")) + 1,
        answer.pop("timings"),
        answer.pop("generation_settings"),
    )
    assert answer == {
        "index": 0,
        "content": "hi\n!",
        "tokens": byte_tokens("hi\n!"),
        "model": "tiny.gguf",
        "prompt": "<s> the rain",
        "id_slot": 2,
        "slot_id": 2,
        "stop": True,
        "stop_type": "limit",
        "stopped_eos": False,
        "stopped_word": False,
        "stopped_limit": True,
        "stopping_word": "",
        "has_new_line": True,
        "truncated": False,
        "tokens_evaluated": length,
        "tokens_predicted": 4,
        "tokens_cached": length + 3,
    }
    assert [timings.pop(count) for count in ("cache_n", "prompt_n", "predicted_n")] == [0, length, 4]
    rates = {f"{part}_{rate}" for part in ("prompt", "predicted") for rate in ("ms", "per_token_ms", "per_second")}
    assert timings.keys() == rates
    expected = {"temp": 0, "temperature": 0, "n_ctx": 128, "model": "tiny.gguf", "tfs_z": 1, "n_predict": 4}
    assert expected.items() <= settings.items()


@pytest.mark.parametrize("budget", [0, 1, 2, 3])
@pytest.mark.parametrize("name", ["n_predict", "max_tokens", "max_completion_tokens"])
def test_a_small_budget_is_exact_cold_cached_and_streamed(server, name, budget):
    fields = {name: budget, "return_tokens": True, **saying("wxyz")}
    for cache_prompt in (False, True):
        answer = server.post("/completion", prompt="a", cache_prompt=cache_prompt, **fields)
        assert (answer["content"], answer["tokens"]) == ("wxyz"[:budget], byte_tokens("wxyz"[:budget]))
        assert (answer["tokens_predicted"], answer["stop_type"]) == (budget, "limit")
        assert all(map(math.isfinite, answer["timings"].values()))
    assert [event["content"] for event in server.stream(**fields)] == [*"wxyz"[:budget], ""]
    infill = server.post("/infill", input_prefix="a", input_suffix="b", **fields)
    assert infill["content"] == "wxyz"[:budget]


def test_unlimited_budgets_end_with_the_context(server):
    assert server.complete([BOS] * 100, n_predict=-2)["tokens_predicted"] == 28
    assert server.complete(n_predict=-1)["tokens_predicted"] == 512


def test_the_servers_cap_beats_any_budget(serve):
    server = serve("-n", 3)
    assert [server.complete(n_predict=n)["tokens_predicted"] for n in (-2, -1, 0, 2, 50)] == [3, 3, 0, 2, 3]


def test_an_end_token_counts_and_is_not_shown(server):
    fields = saying([*byte_tokens("o"), EOS, *byte_tokens("k")])
    answer = server.complete(**fields, ignore_eos=False)
    assert (answer["content"], answer["tokens_predicted"], answer["stop_type"]) == ("o", 2, "eos")
    assert (answer["stopped_eos"], answer["stopped_limit"]) == (True, False)
    assert EOS not in server.complete(**fields)["tokens"]


@pytest.mark.parametrize(
    ("stop", "content", "word"),
    [("345", "12", "345"), (["9", "45", "2x"], "123", "45"), (["1"], "", "1"), (["", "56x"], "123456", "")],
)
def test_no_part_of_a_stop_is_sent_and_what_was_held_back_is_flushed(server, stop, content, word):
    fields = {"stop": stop, "n_predict": 6, **saying("123456")}
    answer, events = server.complete(**fields), server.stream(**fields)
    assert answer["content"] == "".join(event["content"] for event in events) == content
    for last in (answer, events[-1]):
        assert (last["stopping_word"], last["stop_type"]) == (word, "word" if word else "limit")


def test_a_stream_is_its_tokens_and_then_a_summary(server):
    *chunks, last = server.stream(n_predict=2, id_slot=5, **saying("ok"))
    common = {"index": 0, "stop": False, "id_slot": 1, "slot_id": 1, "tokens_evaluated": 2}
    assert chunks == [
        {**common, "content": letter, "tokens": byte_tokens(letter), "tokens_predicted": count}
        for count, letter in enumerate("ok", start=1)
    ]
    assert (last["content"], last["stop"], last["timings"]["predicted_n"]) == ("", True, 2)


def test_a_stream_can_report_progress_and_timings(serve):
    events = serve("-b", 16).stream(
        [BOS] * 40, n_predict=2, ignore_eos=True, return_progress=True, timings_per_token=True
    )
    assert [event["prompt_progress"]["processed"] for event in events[:-3]] == [0, 16, 32, 40]
    assert [event["timings"]["predicted_n"] for event in events[-3:]] == [1, 2, 2]


@pytest.mark.parametrize("post_sampling_probs", [False, True])
@pytest.mark.parametrize(
    ("raw", "text"),
    [
        ("é".encode(), "é"),
        ("€!".encode(), "€!"),
        ("🙂".encode(), "🙂"),
        (b"\xff!", "\ufffd!"),
        (b"!\xe2\x82", "!\ufffd"),
    ],
)
def test_every_part_of_a_character_has_its_probabilities(server, raw, text, post_sampling_probs):
    fields = {"n_predict": len(raw), "n_probs": 2, "post_sampling_probs": post_sampling_probs, **saying(raw)}
    answer, chunks = server.complete(**fields), server.stream(**fields)[:-1]
    entries = answer["completion_probabilities"]
    assert answer["content"] == "".join(chunk["content"] for chunk in chunks) == text
    assert [entry for chunk in chunks for entry in chunk["completion_probabilities"]] == entries
    assert [(entry["id"], entry["bytes"]) for entry in entries] == [(3 + byte, [byte]) for byte in raw]
    measure = "prob" if post_sampling_probs else "logprob"
    assert entries[0].keys() == {"id", "token", "bytes", measure, f"top_{measure}s", "content", "probs"}


def test_log_probabilities_are_the_models_own_and_probs_follow_the_samplers(server):
    [plain] = server.complete(n_predict=1, n_probs=3, ignore_eos=False)["completion_probabilities"]
    [forced] = server.complete(n_predict=1, n_probs=None, logprobs=3, **saying("Q"))["completion_probabilities"]
    assert len(plain["top_logprobs"]) == 3
    assert forced["top_logprobs"] == plain["top_logprobs"]
    assert forced["logprob"] < plain["logprob"] == plain["top_logprobs"][0]["logprob"] < 0
    assert forced["probs"] == [{"tok_str": "Q", "prob": 1}]


@pytest.mark.parametrize(
    "penalty",
    [{"presence_penalty": 1000}, {"frequency_penalty": 1000}, {"repeat_penalty": 1000}, {"dry_multiplier": 1000}],
    ids=str,
)
def test_penalties_see_the_prompt_whether_or_not_it_was_cached(server, penalty):
    prompt, fields = byte_tokens("P" * 40), {"n_predict": 1, "logit_bias": [[*byte_tokens("P"), 50]]}
    assert server.complete(prompt, **fields)["content"] == "P"
    cold, cached = (server.complete(prompt, cache_prompt=cache, **fields, **penalty) for cache in (False, True))
    assert (cold["timings"]["cache_n"], cached["timings"]["cache_n"]) == (0, 39)
    assert cold["content"] == cached["content"] != "P"


@pytest.mark.parametrize(
    ("prompt", "evaluated"),
    [
        ("a</s>", "<s> a</s>"),
        ("", "<s>"),
        ([*byte_tokens("x"), 3.0 + ord("y")], "xy"),
        (["a", *byte_tokens("x"), "b"], "<s> ax b"),
        ([*byte_tokens("x"), "b"], "x b"),
        (["a"], "<s> a"),
        ({"prompt_string": "a"}, "<s> a"),
        ("a\0b", "<s> a\0b"),
        ("a\ud83d", "<s> a\ufffd"),
    ],
    ids=ascii,
)
def test_forms_of_a_prompt(server, prompt, evaluated):
    assert server.complete(prompt)["prompt"] == evaluated


def test_a_list_of_prompts_is_answered_in_order_as_each_alone(server):
    prompts = ["the", byte_tokens("x" * 70), ["a", 9], "the", "an", "in"]
    answers = server.complete(prompts)
    assert [answer["index"] for answer in answers] == list(range(6))
    assert [answer["tokens"] for answer in answers] == [server.complete([prompt])["tokens"] for prompt in prompts]
    events = server.stream(prompts, n_predict=4, temperature=0, ignore_eos=True)
    for index, answer in enumerate(answers):
        own = [event for event in events if event["index"] == index]
        assert [event["tokens"] for event in own] == [*([token] for token in answer["tokens"]), []]


def test_copies_of_a_completion_take_consecutive_seeds(server):
    fields = {"temperature": 2, "n_predict": 10}
    copies = [answer["tokens"] for answer in server.complete(n=2, seed=5, **fields)]
    assert copies == [server.complete(seed=seed, **fields)["tokens"] for seed in (5, 6)]
    assert copies[0] != copies[1]


def test_response_fields_come_back_flat(server):
    paths = ["content", "timings/predicted_n", "missing", "content/deeper"]
    assert server.complete(response_fields=paths, **saying("ab")) == {"content": "abab", "timings/predicted_n": 4}
    assert server.complete(response_fields=[""]) == {}


def test_id_slot_waits_for_its_slot_and_slot_id_does_not(server):
    with server.occupy(slot=1):
        assert server.complete(slot_id=1)["id_slot"] != 1
        waiting = server.send("/completion", {"prompt": "a", "n_predict": 1, "id_slot": 1})
        assert server.complete()["stop"]
    assert json.load(waiting.getresponse())["id_slot"] == 1
    waiting.close()


def test_without_context_shift_the_context_is_a_limit(serve):
    server = serve("-c", 128, "-np", 2, "--no-context-shift")
    answer = server.complete([BOS] * 60, n_predict=50)
    assert (answer["tokens_predicted"], answer["stop_type"], answer["truncated"]) == (4, "limit", False)
    assert server.request("/completion", {"prompt": [BOS] * 65, "stream": True}).json["error"] == {
        "code": 400,
        "type": "exceed_context_size_error",
        "message": "request (65 tokens) exceeds the available context size (64 tokens)",
        "n_prompt_tokens": 65,
        "n_ctx": 64,
    }


def test_flags_give_defaults_that_a_request_can_replace(serve):
    server = serve("--temp", 0, "--logit-bias", "68+100", "--keep", 9, "-a", "pet")
    answer = server.post("/completion", prompt="a", n_predict=2, logit_bias=None)
    assert (answer["content"], answer["model"], answer["generation_settings"]["n_keep"]) == ("AA", "pet", 9)
    assert server.complete(**saying("B"))["content"] == "BBBB"


SYSTEM = {"prompt": "the", "anti_prompt": "Ann:", "assistant_name": "Bot:"}


def test_a_system_prompt_is_for_one_request(server):
    assert server.complete(system_prompt=SYSTEM)["prompt"] == "<s> the a"
    assert server.complete()["prompt"] == "<s> a"
    assert "--props" in server.request("/props", {"system_prompt": SYSTEM}).refusal(501, "not_supported_error")


def test_a_system_prompt_lasts_under_props(serve, tmp_path):
    (tmp_path / "system.json").write_text('{"prompt": "an"}')
    server = serve("--props", "-spf", tmp_path / "system.json")
    assert server.complete()["prompt"] == "<s> an a"
    server.complete(system_prompt=SYSTEM)
    assert server.complete()["prompt"] == "<s> the a"
    assert {"user_name": "Ann:", "assistant_name": "Bot:"}.items() <= server.get("/props").items()
    assert server.post("/props", system_prompt="") == {"success": True}
    assert server.complete()["prompt"] == "<s> a"
