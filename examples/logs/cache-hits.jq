# The share of prompt tokens that came from the cache:  jq -n -f cache-hits.jq llamasrv.log
reduce (inputs | select(.message == "timings")) as $task (
  {tasks: 0, cached: 0, evaluated: 0};
  .tasks += 1 | .cached += $task.cache_n | .evaluated += $task.prompt_n
)
| .hit_rate = if .tasks > 0 then .cached / (.cached + .evaluated) else null end
