# Percentiles of finished tasks' times, in milliseconds:  jq -n -f latency.jq llamasrv.log
def percentiles:
  sort | {p50: .[length * 50 / 100 | ceil - 1], p95: .[length * 95 / 100 | ceil - 1], max: .[-1]};

[inputs | select(.message == "timings") | {queue_ms, prompt_ms, predicted_ms, predicted_n}]
| {
    tasks: length,
    queue_ms: map(.queue_ms) | percentiles,
    first_token_ms: map(select(.predicted_n > 0) | .queue_ms + .prompt_ms) | percentiles,
    # The first token comes with the prompt.
    between_tokens_ms: map(select(.predicted_n > 1) | .predicted_ms / (.predicted_n - 1)) | percentiles,
    total_ms: map(.queue_ms + .prompt_ms + .predicted_ms) | percentiles
  }
