import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.client import ENDLESS, eventually

LLAMA_CPP_NAMES = {
    *("prompt_tokens_total", "prompt_seconds_total", "tokens_predicted_total", "tokens_predicted_seconds_total"),
    *("n_decode_total", "n_tokens_max", "prompt_tokens_seconds", "predicted_tokens_seconds"),
    *("requests_processing", "requests_deferred", "n_busy_slots_per_decode"),
}


def scrape(server):
    reply = server.request("/metrics")
    assert reply.headers["Content-Type"].startswith("text/plain; version=0.0.4")
    samples = (sample for family in text_string_to_metric_families(reply.body.decode()) for sample in family.samples)
    return {" ".join([sample.name, *sample.labels.values()]): sample.value for sample in samples}


def test_it_needs_the_flag(server, serve):
    assert "--metrics" in server.request("/metrics").refusal(501, "not_supported_error")
    assert [each.get("/props")["endpoint_metrics"] for each in (server, serve("--metrics"))] == [False, True]


def test_a_new_server_has_llama_cpps_names_at_zero(serve):
    series = {name: value for name, value in scrape(serve("--metrics")).items() if name.startswith("llamacpp")}
    assert series == {f"llamacpp:{name}": 0 for name in LLAMA_CPP_NAMES}


def test_the_counts_agree_with_the_answers(serve):
    server = serve("--metrics", "--draft-max", 0)
    timings = [server.complete(list(range(3, end)), n_predict=n)["timings"] for end, n in ((43, 0), (53, 30), (9, 1))]
    prompt_s, predicted_s = (sum(each[name] for each in timings) / 1000 for name in ("prompt_ms", "predicted_ms"))
    series = scrape(server)
    expected = {
        "llamacpp:prompt_tokens_total": 40 + 10 + 1,
        "llamacpp:tokens_predicted_total": 31,
        "llamacpp:n_decode_total": 32,
        "llamacpp:n_tokens_max": 79,
        "llamacpp:n_busy_slots_per_decode": 1,
        "llamasrv_cache_hit_tokens_total": 40 + 5,
        "llamasrv_cache_capacity_pages": server.engine.capacity.pages,
        "llamasrv_cache_used_pages": 3,
        "llamasrv_cache_reserved_pages": 0,
        "llamasrv_cache_entries": 1,
        "llamasrv_tasks_total finished": 3,
        "llamasrv_queue_seconds_count": 3,
        "llamasrv_time_to_first_token_seconds_count": 2,
        "llamasrv_time_between_tokens_seconds_bucket +Inf": 29,
    }
    assert {name: series[name] for name in expected} == expected
    assert 0 < series["llamacpp:prompt_seconds_total"] <= prompt_s + 1e-5
    between = series["llamasrv_time_between_tokens_seconds_sum"]
    assert series["llamacpp:tokens_predicted_seconds_total"] == between
    assert 0 < between + series["llamacpp:prompt_seconds_total"] <= prompt_s + predicted_s + 1e-5
    assert series["llamacpp:predicted_tokens_seconds"] == pytest.approx(31 / between)


def test_a_scrape_sees_running_and_waiting_tasks_in_mid_step(serve):
    server = serve("--metrics", "-np", 1)
    with server.occupy():
        eventually(lambda: scrape(server)["llamacpp:tokens_predicted_total"])
        with server.paused():
            waiting = server.send("/completion", ENDLESS)
            eventually(lambda: server.waiting)
            series = scrape(server)
            waiting.close()
            eventually(lambda: not server.waiting)
    assert (series["llamacpp:requests_processing"], series["llamacpp:requests_deferred"]) == (1, 1)
    assert series["llamasrv_cache_reserved_pages"] >= series["llamasrv_cache_used_pages"] > 0
    assert eventually(lambda: scrape(server)["llamasrv_tasks_total abandoned"]) == 1
