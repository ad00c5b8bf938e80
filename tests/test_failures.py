"""Five failures that users of llama.cpp's server reported, and that must never come back."""

import numpy as np
import pytest

from tests.support.models import TinyModel

WINDOW = 100


def tokens(seed, count):
    """A prompt whose first token is its seed's own, so that two seeds share no prefix."""
    return [3 + seed, *np.random.default_rng(seed).integers(3, 290, count - 1).tolist()]


def reused_and_evaluated(answer):
    return answer["timings"]["cache_n"], answer["timings"]["prompt_n"]


@pytest.fixture
def narrow(serve):
    return serve("-c", WINDOW, "-np", 1)


def poisoned(value):
    norm = np.ones(TinyModel.width)
    norm[5] = value
    return TinyModel(tensors={"output_norm.weight": norm})


class TestNoEmptySuccess:
    @pytest.mark.parametrize("value", [np.nan, np.inf])
    def test_a_non_finite_logit_is_an_error_on_every_route(self, serve, value):
        server = serve("--embedding", model=poisoned(value))
        for path, body in [
            ("/completion", {"prompt": "a", "temperature": 0}),
            ("/completion", {"prompt": ["a", "b"], "top_k": 0}),
            ("/infill", {"input_prefix": "a", "input_suffix": "b"}),
            ("/embedding", {"content": "a"}),
        ]:
            assert "finite" in server.request(path, body).refusal(500, "server_error")
        [event] = server.stream()
        assert (event["error"]["code"], event["error"]["type"]) == (500, "server_error")
        assert server.get("/health") == {"status": "ok"}

    def test_a_non_finite_logit_is_logged(self, launch, tmp_path):
        server = launch("-m", poisoned(np.nan).write(tmp_path / "nan.gguf")).ready()
        assert server.request("/completion", {"prompt": "a"}).status == 500
        assert "finite" in server.line("task failed", level="ERROR")["error"]

    def test_a_failed_step_fails_its_tasks_and_no_later_one(self, narrow):
        expected = narrow.complete(cache_prompt=False)["tokens"]
        with narrow.before_each_step(lambda: 1 / 0):
            narrow.request("/completion", {"prompt": "a"}).refusal(500, "server_error")
            assert narrow.stream()[-1]["error"]["code"] == 500
        assert narrow.complete()["tokens"] == expected

    def test_the_embedding_flag_leaves_completion_as_it_was(self, serve, server):
        assert serve("--embedding").complete()["tokens"] == server.complete()["tokens"]


class TestPromptsLongerThanTheContext:
    @pytest.mark.parametrize("cache_prompt", [True, False])
    def test_every_length_is_served(self, narrow, cache_prompt):
        for length in (WINDOW - 1, WINDOW, WINDOW + 1, 2 * WINDOW, 2 * WINDOW + 1, 50 * WINDOW):
            for n_keep in (0, 30, -1, 10**6):
                answer = narrow.complete(tokens(1, length), cache_prompt=cache_prompt, n_keep=n_keep)
                assert (len(answer["tokens"]), answer["truncated"], answer["tokens_cached"]) == (4, True, WINDOW)

    @pytest.mark.parametrize("cache_prompt", [True, False])
    def test_an_infill_is_trimmed_to_fit(self, narrow, cache_prompt):
        long = {"input_prefix": "p" * 900, "input_suffix": "s" * 900, "input_extra": [{"text": "x" * 900}]}
        answer = narrow.post("/infill", **long, n_predict=4, ignore_eos=True, cache_prompt=cache_prompt)
        assert answer["tokens_predicted"] == 4
        assert answer["tokens_evaluated"] < WINDOW
        assert "x<|file_sep|> filename\n<s><|fim_prefix|>p" in answer["prompt"]
        assert "p<|fim_suffix|> s" in answer["prompt"]
        assert answer["prompt"].endswith("s<|fim_middle|>")

    def test_a_cold_megabyte_evaluates_one_window(self, narrow):
        assert reused_and_evaluated(narrow.complete("the rain " * 120_000)) == (0, WINDOW)


def test_a_chat_of_ten_contexts_evaluates_only_its_new_tokens_on_every_turn(narrow):
    history, turn = [], 0
    while len(history) < 10 * WINDOW:
        said = tokens(turn, 5 + 7 * turn % 40)
        answer = narrow.complete(history + said, n_predict=6)
        unevaluated = 1 if history else 0  # the last token of an answer is sampled, and no more
        assert reused_and_evaluated(answer) == (len(history) - unevaluated, len(said) + unevaluated)
        history, turn = history + said + answer["tokens"], turn + 1


class TestCacheAndContextAreUsed:
    def test_the_cache_is_on_by_default_and_matches_to_the_token(self, server):
        prompt = tokens(2, 47)
        assert reused_and_evaluated(server.complete(prompt)) == (0, 47)
        assert reused_and_evaluated(server.complete(prompt, id_slot=3)) == (46, 1)
        assert reused_and_evaluated(server.complete([*prompt[:35], 1, 1])) == (35, 2)
        assert reused_and_evaluated(server.complete(prompt, cache_prompt=False)) == (0, 47)

    def test_an_over_long_prompt_is_seen_to_the_last_token_that_fits(self, narrow):
        def probabilities(changed):
            prompt = tokens(3, 250)
            prompt[changed] = 1
            answer = narrow.complete(prompt, n_predict=1, n_probs=3, cache_prompt=False)
            assert answer["tokens_evaluated"] == answer["tokens_cached"] == WINDOW
            return answer["completion_probabilities"]

        kept, first_of_tail = 4, 250 - (WINDOW - 4)
        unseen = probabilities(kept)
        assert probabilities(first_of_tail - 1) == unseen
        assert probabilities(first_of_tail) != unseen
        assert probabilities(kept - 1) != unseen

    def test_four_users_who_arrive_together_evaluate_their_system_prompt_once(self, server):
        system = tokens(4, 90)
        answers = server.complete_together([{"prompt": system + tokens(10 + user, 6)} for user in range(4)])
        assert sorted(map(reused_and_evaluated, answers)) == [(0, 96), (90, 6), (90, 6), (90, 6)]


@pytest.mark.parametrize("flags", [(), ("-t", 2), ("-t", 3, "-b", 7), ("-ub", 33)], ids=str)
def test_four_at_once_are_bit_identical_to_each_alone(serve, server, flags):
    sampling = {"temperature": 1.2, "repeat_penalty": 1.1, "n_probs": 4}
    poems = [
        {"prompt": tokens(20, 9) + tokens(21 + user, 1 + 33 * user), "seed": user, "n_predict": 30 + user, **sampling}
        for user in range(4)
    ]
    alone = [server.complete(**poem, cache_prompt=False)["completion_probabilities"] for poem in poems]
    assert all(len({entry["id"] for entry in entries}) > 10 for entries in alone)
    crowded = serve("-c", 128, *flags)
    for _ in ("cold", "cached"):
        answers = crowded.complete_together(poems)
        assert len({answer["id_slot"] for answer in answers}) > 1
        assert [answer["completion_probabilities"] for answer in answers] == alone
