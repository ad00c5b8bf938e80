"""The part of a step that runs off the event loop: the back end's batch, then each task's use of its rows."""

import time
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from llamasrv.engine.embedding import Embedding
from llamasrv.engine.generation import Generation, Piece
from llamasrv.engine.slot import Slot
from llamasrv.errors import ApiError
from llamasrv.logs import log
from llamasrv_kernels.backend import Backend, Batch, Result

_PATIENCE, LEAST_PATIENCE = 0.1, 0.001  # how long a step waits for grammars' masks: a share of its time, and seconds


@dataclass
class Patience:
    """What is left of a step's time to wait for masks."""

    seconds: float

    def lasts_for(self, slot: Slot) -> bool:
        began = time.monotonic()
        is_ready = slot.is_ready(began + self.seconds)
        self.seconds -= time.monotonic() - began
        return is_ready


@dataclass
class Share:
    """A slot's part of a batch, and what came of it."""

    slot: Slot
    count: int
    draft: list[int] = field(default_factory=list)
    """Guesses that follow the `count` tokens, each with a row of its own."""
    most_guesses: int = 0
    """For the next step."""
    first_result: int = 0
    pieces: list[Piece] = field(default_factory=list)
    error: ApiError | None = None

    @property
    def goes_on(self) -> bool:
        """Whether it was in mid-generation, and can go on at once."""
        return (
            self.slot.is_generating
            and not self.error
            and self.slot.is_ready()
            and bool(self.slot.generation and not self.slot.generation.stop_type)
        )

    def ask(self, batch: Batch) -> None:
        """Ask for results from the rows that were last added to `batch`."""
        job, first_row = self.slot.task.job, len(batch.rows) - self.count - len(self.draft)
        if isinstance(job, Embedding):
            self.first_result = len(batch.states)
            batch.states += range(first_row, len(batch.rows))
            return
        self.first_result = len(batch.outputs)
        batch.outputs += range(first_row, first_row + self._scored)
        if self.slot.wants_logits(self.count):
            if job.sampler.needs_only_shortlist and not job.constraint:
                batch.shortlisted.update(range(len(batch.outputs), len(batch.outputs) + 1 + len(self.draft)))
            batch.outputs += range(first_row + self.count - 1, len(batch.rows))

    def take(self, result: Result, streams: int, patience: Patience) -> None:
        job = self.slot.task.job
        if isinstance(job, Embedding):
            job.add(result.states[self.first_result :][: self.count])
            return
        logits, following = result.logits[self.first_result :], self.slot.sequence.n_past + 1
        job.prompt_draws += map(
            job.sampler.score, logits, self.slot.sequence.tokens[following : following + self._scored]
        )
        if self.slot.wants_logits(self.count):
            self._generate(job, logits[self._scored :], patience)
            if not self.pieces:  # its mask is late, so it stays in place, and a later step gives these logits again
                self.slot.sequence.n_past -= self.count
                return
            account = self.slot.account
            account.settle(len(self.draft), len(self.pieces) - 1, streams)
            room = 0 if job.stop_type else min(self.most_guesses, job.limits.tokens - job.predicted - 1)
            account.guess(self.slot.sequence.tokens, [piece.draw.token for piece in self.pieces], room)

    @property
    def _scored(self) -> int:
        return min(self.count, self.slot.unscored)

    def _generate(self, job: Generation, rows: NDArray[np.float32], patience: Patience) -> None:
        """Sample just as without a draft. A guess only decides whether the next row's logits are of any use."""
        for logits, guess in zip(rows, [*self.draft, None], strict=False):
            while not (piece := job.advance(logits)):
                if not patience.lasts_for(self.slot):
                    return
            self.pieces.append(piece)
            if job.stop_type or piece.draw.token != guess or not patience.lasts_for(self.slot):
                break


def run_step(backend: Backend, batch: Batch, shares: list[Share]) -> None:
    """A failure of the back end is raised. One in a task is kept in its share, and harms no other."""
    began = time.monotonic()
    result = backend.run(batch)
    patience = Patience(max(LEAST_PATIENCE, _PATIENCE * (time.monotonic() - began)))
    for share in shares:
        try:
            share.take(result, len(shares), patience)
        except Exception as error:
            share.error = as_api_error(error)
    for share in shares:
        patience.lasts_for(share.slot)


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    log.error("unexpected error", exc_info=error)
    return ApiError(f"the server failed with {type(error).__name__}; its log has the details")
