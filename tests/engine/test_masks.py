from concurrent.futures import Future

from llamasrv.engine.draft.policy import Drafting
from llamasrv.engine.task import Failed
from llamasrv.errors import InvalidRequestError
from tests.support.rig import Rig, Seer, text


class Late:
    """A constraint that allows anything, and is slow to say so after every fifth token."""

    def __init__(self):
        self.accepted = []
        self.mask = Future()
        self.mask.set_result(None)

    def accept(self, token):
        self.accepted.append(token)
        if len(self.accepted) % 5 == 0:
            self.mask = Future()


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
