"""The part of a step that runs off the event loop: the back end's batch, then each task's use of its rows."""

from dataclasses import dataclass

from llamasrv.engine.embedding import Embedding
from llamasrv.engine.generation import Piece
from llamasrv.engine.slot import Slot
from llamasrv.errors import ApiError
from llamasrv.logs import log
from llamasrv_kernels.backend import Backend, Batch, Result


@dataclass
class Share:
    """A slot's part of a batch, and what came of it."""

    slot: Slot
    count: int
    output: int | None = None
    first_state: int = 0
    piece: Piece | None = None
    error: ApiError | None = None

    def ask(self, batch: Batch) -> None:
        """Ask for results from the rows that were last added to `batch`."""
        if isinstance(self.slot.task.job, Embedding):
            self.first_state = len(batch.states)
            batch.states += range(len(batch.rows) - self.count, len(batch.rows))
        elif self.slot.wants_logits(self.count):
            self.output = len(batch.outputs)
            batch.outputs.append(len(batch.rows) - 1)

    def take(self, result: Result) -> None:
        job = self.slot.task.job
        if isinstance(job, Embedding):
            job.add(result.states[self.first_state :][: self.count])
        elif self.output is not None:
            self.piece = job.advance(result.logits[self.output])


def run_step(backend: Backend, batch: Batch, shares: list[Share]) -> None:
    """A failure of the back end is raised. One in a task is kept in its share, and harms no other."""
    result = backend.run(batch)
    for share in shares:
        try:
            share.take(result)
        except Exception as error:
            share.error = as_api_error(error)


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    log.error("unexpected error", exc_info=error)
    return ApiError(f"the server failed with {type(error).__name__}; its log has the details")
