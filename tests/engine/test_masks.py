from concurrent.futures import Future

import pytest

from llamasrv.engine.draft.policy import Drafting
from llamasrv.engine.task import Failed
from llamasrv.errors import InvalidRequestError
from tests.support.rig import Greedy, Rig, Seer, text


class Late:
    """A constraint that allows anything, and is slow to say so after every fifth token."""

    is_deferred = False

    def __init__(self):
        self.accepted = []
        self.mask = Future()
        self.mask.set_result(None)

    def accept(self, token, may_defer):
        self.accepted.append(token)
        if len(self.accepted) % 5 == 0:
            self.mask = Future()


class Deferring(Late):
    """One that starts on a mask only when a draw needs it, and is always slow."""

    def accept(self, token, may_defer):
        self.accepted.append(token)
        self.is_deferred = may_defer

    def check(self, token):
        return len(self.accepted) % 5 > 0

    def start_mask(self):
        self.is_deferred, self.mask = False, Future()


@pytest.fixture(autouse=True)
def checking(monkeypatch):
    def sample_checked(sampler, logits, check):
        return sampler.sample(logits, None) if check(0) else None

    monkeypatch.setattr(Greedy, "can_check", True, raising=False)
    monkeypatch.setattr(Greedy, "sample_checked", sample_checked, raising=False)


@pytest.mark.parametrize("wrong_every", [1, 3, 50])
def test_a_draw_that_needs_a_late_mask_is_made_again_even_as_the_window_slides(wrong_every):
    seer = Seer(wrong_every)
    rig = seer.rig = Rig(64, drafting=Drafting([seer], 15))
    other, slow = rig.submit(text(0, 5), 999), rig.submit(text(1, 5), 150, constraint=(late := Deferring()))
    masks = 0
    while not slow.end:
        rig.step()
        if not late.mask.done():
            rig.step()
            assert {client for client, _ in rig.rows} == {other}
            late.mask.set_result(None)
            masks += 1
    assert rig.answers_as_alone(slow)
    assert late.accepted == slow.history[5:-1]
    assert (len(slow.draws), masks) == (150, 29)


def test_a_task_sits_out_until_its_mask_comes_and_drops_the_rest_of_its_draft():
    seer = Seer(wrong_every=50)
    rig = seer.rig = Rig(64, drafting=Drafting([seer], 15))
    other, slow = rig.submit(text(0, 5), 999), rig.submit(text(1, 5), 20, constraint=(late := Late()))
    while not slow.end:
        rig.step()
        if not late.mask.done():
            rig.step()
            assert {client for client, _ in rig.rows} == {other}
            late.mask.set_result(None)
    assert rig.answers_as_alone(slow)
    assert late.accepted == slow.history[5:-1]
    assert slow.tally.drafted > slow.tally.accepted > 0


def test_a_mask_that_fails_ends_only_its_task():
    rig, late = Rig(64), Late()
    other, failing = rig.submit(text(0, 5), 9), rig.submit(text(1, 5), 9, constraint=late)
    while late.mask.done():
        rig.step()
    late.mask.set_exception(error := InvalidRequestError("too complex"))
    rig.drain()
    assert failing.end == Failed(failing.task, error)
    assert len(other.draws) == 9
