"""The record of what the workers owe."""

from torchfix._base.layout import Layout
from torchfix._group.traffic import Traffic


class _ResumeIteration:
    pass


def test_a_batch_is_owed_from_its_task_until_its_delivery():
    traffic = Traffic(Layout(), 2)
    traffic.note_sent(1, (7, [3, 4]))
    traffic.note_arrived(1)
    assert traffic.owed == {7: (1, [3, 4])}
    traffic.note_delivered((7, "batch"))
    assert not traffic.owed and traffic.sent == traffic.received == [0, 1]


def test_a_worker_that_is_sent_none_has_retired():
    traffic = Traffic(Layout(), 2)
    traffic.note_sent(0, None)
    assert traffic.retired == {0}


def test_the_last_acknowledgement_of_a_reset_cancels_the_old_epochs_tasks():
    traffic = Traffic(Layout(), 2)
    traffic.note_sent(0, (0, [None]))
    for worker in range(2):
        traffic.note_sent(worker, _ResumeIteration())
    traffic.note_delivered((_ResumeIteration(), None))
    assert traffic.owed and traffic.acknowledgements == 1
    traffic.note_delivered(_ResumeIteration())  # torch 1.7 sends it bare.
    assert not traffic.owed and not traffic.acknowledgements
