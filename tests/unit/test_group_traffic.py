"""The record of what the workers have yet to send."""

from torchfix._adapters.torch import Torch13
from torchfix._contract import NO_BATCH, Config
from torchfix._group.group import Traffic


class _ResumeIteration:
    pass


def new_traffic():
    return Traffic(Config(Torch13(), None, None, 0, "fork", False, size=2))


def test_a_batch_is_outstanding_until_its_delivery_but_is_sent_again_only_until_its_arrival():
    traffic = new_traffic()
    traffic.note_sent(1, (7, [3, 4]), "packet")
    assert traffic.unanswered == [{}, {7: "packet"}]
    traffic.note_arrived(1, 7, (7, "batch"))
    assert traffic.outstanding == {7: (1, [3, 4])} and traffic.unanswered == [{}, {}]
    traffic.note_delivered((7, "batch"))
    assert not traffic.outstanding and traffic.answers == [0, 1]


def test_a_worker_that_is_sent_none_has_retired():
    traffic = new_traffic()
    traffic.note_sent(0, None, "packet")
    assert traffic.retired == {0} and traffic.unanswered == [{}, {}]


def test_a_reset_cancels_the_old_epochs_tasks():
    traffic = new_traffic()
    traffic.note_sent(0, (0, [None]), "task")
    for worker in range(2):
        traffic.note_sent(worker, _ResumeIteration(), "resume")
    assert traffic.unanswered == [{NO_BATCH: "resume"}] * 2
    traffic.note_delivered((_ResumeIteration(), None))
    assert traffic.outstanding and traffic.acknowledgements == 1
    traffic.note_delivered(_ResumeIteration())  # torch 1.7 sends it bare.
    assert not traffic.outstanding and not traffic.acknowledgements
