"""Renders a request's events in llama.cpp's own protocol: the fields of 2023's server, and today's."""

from dataclasses import dataclass, field
from typing import Any

import orjson

from llamasrv.engine.generation import Generation
from llamasrv.engine.task import Event, Failed, Finished, Progress, Tally, Task, Token
from llamasrv.http.json_text import to_json
from llamasrv.http.schemas import CompletionSettings
from llamasrv.http.service import Service
from llamasrv.logs import log
from llamasrv.sampling.sampler import Draw


@dataclass
class _Answer:
    prompt: str
    texts: list[str] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    probabilities: list[orjson.Fragment] = field(default_factory=list)


class NativeAnswers:
    """Building one decodes the prompts, so it belongs off the event loop."""

    def __init__(self, service: Service, settings: CompletionSettings, tasks: list[Task]) -> None:
        self.settings, self.tasks, self.unfinished = settings, tasks, len(tasks)
        self._tokenizer, self._model_name = service.loaded.tokenizer, service.model_name
        prompts = [self._tokenizer.decode(task.prompt.data) for task in tasks[:: settings.n_cmpl]]
        self._answers = [_Answer(prompts[task.index // settings.n_cmpl]) for task in tasks]

    def render(self, event: Event) -> dict[str, Any] | None:
        """The stream's event for it, if it has one. For `Finished`, that is also the unstreamed answer."""
        match event:
            case Progress(tally) if self.settings.return_progress:
                counts = {"total": len(tally.task.prompt), "cache": tally.reused, "processed": tally.prompt_position}
                return self._chunk(tally, "", []) | {"prompt_progress": counts | {"time_ms": int(tally.prompt_ms)}}
            case Token():
                return self._token(event)
            case Failed(_, error):
                raise error
            case Finished(tally):
                self.unfinished -= 1
                return _select(self._final(tally), self.settings.response_fields)
        return None

    def _token(self, event: Token) -> dict[str, Any] | None:
        answer, draw = self._answers[event.tally.task.index], event.piece.draw
        answer.texts.append(event.piece.text)
        answer.tokens.append(draw.token)
        probabilities = [orjson.Fragment(to_json(self._probabilities(draw)))] if self.settings.n_probs else []
        if not self.settings.stream:
            answer.probabilities += probabilities
            return None
        chunk = self._chunk(event.tally, event.piece.text, [draw.token])
        if probabilities:
            chunk["completion_probabilities"] = probabilities
        if self.settings.timings_per_token:
            chunk["timings"] = event.tally.timings
        return chunk

    def _chunk(self, tally: Tally, content: str, tokens: list[int]) -> dict[str, Any]:
        return {
            "index": tally.task.index,
            "content": content,
            "tokens": tokens,
            "stop": False,
            "id_slot": tally.slot_id,
            "slot_id": tally.slot_id,
            "tokens_predicted": tally.predicted,
            "tokens_evaluated": tally.prompt_in_window,
        }

    def _final(self, tally: Tally) -> dict[str, Any]:
        answer, generation, whole = self._answers[tally.task.index], tally.task.job, not self.settings.stream
        assert isinstance(generation, Generation)
        content = "".join(answer.texts)
        log.debug("completion", task_id=tally.task.id, prompt=answer.prompt, content=content)
        tokens = answer.tokens if whole and self.settings.return_tokens else []
        return {
            **self._chunk(tally, content if whole else "", tokens),
            "stop": True,
            "model": self._model_name,
            "prompt": answer.prompt,
            "has_new_line": generation.has_new_line,
            "stop_type": generation.stop_type,
            **{f"stopped_{reason}": generation.stop_type == reason for reason in ("eos", "word", "limit")},
            "stopping_word": generation.stopping_word,
            "truncated": tally.truncated,
            "tokens_cached": tally.cached,
            "timings": tally.timings,
            "generation_settings": tally.task.settings,
            **({"completion_probabilities": answer.probabilities} if whole and self.settings.n_probs else {}),
        }

    def _probabilities(self, draw: Draw) -> dict[str, Any]:
        def spelled(token: int) -> str:
            return self._tokenizer.pieces[token].decode(errors="replace")

        def entry(token: int, measure: str, value: float | None) -> dict[str, Any]:
            return {"id": token, "token": spelled(token), "bytes": list(self._tokenizer.pieces[token]), measure: value}

        after = self.settings.post_sampling_probs
        measure, own, top = (
            ("prob", draw.prob, draw.top_probs) if after else ("logprob", draw.logprob, draw.top_logprobs)
        )
        return {
            **entry(draw.token, measure, own),
            f"top_{measure}s": [entry(token, measure, value) for token, value in top],
            "content": spelled(draw.token),
            "probs": [{"tok_str": spelled(token), "prob": prob} for token, prob in draw.top_probs],
        }


def _select(answer: dict[str, Any], paths: list[str]) -> dict[str, Any]:
    """Only the fields that `paths`, such as "timings/prompt_n", lead to; or all, if there are no paths."""
    selected = {}
    for path in paths:
        value: Any = answer
        for key in path.split("/"):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            selected[path] = value
    return selected if paths else answer
