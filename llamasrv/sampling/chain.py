"""Which samplers a task's settings turn on, and in what order."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from llamasrv.sampling import filters
from llamasrv.sampling.candidates import Candidates, Mask, Tokens
from llamasrv.sampling.dry import Dry
from llamasrv.sampling.history import History
from llamasrv.sampling.infill import infill
from llamasrv.sampling.mirostat import Mirostat
from llamasrv.sampling.penalties import Penalties
from llamasrv.sampling.settings import SamplingSettings
from llamasrv.sampling.vocabulary import Vocabulary

Stage = Callable[[Candidates], Candidates]

_KEEP_THE_BEST = ("top_n_sigma", "top_k", "tfs_z", "top_p", "min_p")
_NOT_WHEN_GREEDY = ("typ_p", "xtc", "temperature")


@dataclass(frozen=True, slots=True)
class TopK:
    count: int

    def __call__(self, candidates: Candidates) -> Candidates:
        return candidates.best(self.count)


def build_chain(
    settings: SamplingSettings,
    vocabulary: Vocabulary,
    prompt: Tokens,
    n_ctx: int,
    allowed: Mask,
    chance: Callable[[], float],
) -> list[Stage]:
    """`allowed`, and `chance`, a uniform number, are for the token being drawn. Samplers that are off are left out."""

    def history(last_n: int) -> History:
        return History(prompt, n_ctx if last_n == -1 else last_n)

    def xtc(candidates: Candidates) -> Candidates:
        if chance() >= settings.xtc_probability:
            return candidates
        return filters.exclude_top_choices(candidates, settings.xtc_threshold, settings.min_keep)

    def stage(name: str) -> Stage | None:
        penalized = settings.repeat_penalty != 1 or settings.presence_penalty or settings.frequency_penalty
        match name:
            case "penalties" if penalized and settings.repeat_last_n:
                return Penalties(settings, vocabulary, history(settings.repeat_last_n))
            case "dry" if settings.dry_multiplier and settings.dry_penalty_last_n:
                return Dry(settings, vocabulary, history(min(settings.dry_penalty_last_n, n_ctx)))
            case "top_n_sigma" if settings.top_n_sigma > 0:
                return lambda candidates: filters.top_n_sigma(candidates, settings.top_n_sigma)
            case "top_k" if 0 < settings.top_k < len(vocabulary):
                return TopK(settings.top_k)
            case "tfs_z" if settings.tfs_z < 1:
                return lambda candidates: filters.tail_free(candidates, settings.tfs_z, settings.min_keep)
            case "typ_p" if settings.typical_p < 1:
                return lambda candidates: filters.typical(candidates, settings.typical_p, settings.min_keep)
            case "top_p" if settings.top_p < 1:
                return lambda candidates: filters.top_p(candidates, settings.top_p, settings.min_keep)
            case "min_p" if settings.min_p > 0:
                return lambda candidates: filters.min_p(candidates, settings.min_p, settings.min_keep)
            case "xtc" if settings.xtc_probability > 0 and settings.xtc_threshold <= 0.5:
                return xtc
            case "temperature" if settings.dynatemp_range > 0 and not settings.mirostat:
                return lambda candidates: filters.dynamic_temperature(
                    candidates, settings.temperature, settings.dynatemp_range, settings.dynatemp_exponent
                )
            case "temperature" if settings.temperature != 1:
                return lambda candidates: filters.temperature(candidates, settings.temperature)
            case "infill":
                end_tokens = np.array(sorted(vocabulary.end_tokens), np.intp)
                return lambda candidates: infill(candidates, vocabulary.pieces, end_tokens[allowed[end_tokens]])
            case "mirostat":
                return Mirostat(settings.mirostat, settings.mirostat_tau, settings.mirostat_eta)
            case "greedy":
                return TopK(1)
        return None

    return [active for name in _order(settings) if (active := stage(name))]


def _order(settings: SamplingSettings) -> list[str]:
    names = list(settings.samplers)
    if "top_k" in names and "tfs_z" not in names:  # clients that send tfs_z do not name it
        names.insert(names.index("top_k") + 1, "tfs_z")
    if settings.temperature > 0:
        return ["temperature", "mirostat"] if settings.mirostat else names
    names = [name for name in names if name not in _NOT_WHEN_GREEDY]
    while names and names[-1] in _KEEP_THE_BEST:
        names.pop()
    return [*names, "greedy"]
