"""What each death under one worker id costs."""

import random

import pytest

from torchfix._caller.replacement import Tries, Verdict

RETRY, ERROR, GIVE_UP = Verdict


class Task:
    pass


@pytest.mark.parametrize("retries", [0, 1, 3])
def test_a_task_has_its_retries_whatever_arrives_meanwhile(retries):
    tries, task = Tries(), Task()
    verdicts = [tries.count(task, answers, retries) for answers in range(retries + 1)]
    assert verdicts == [*((RETRY, n + 1) for n in range(retries)), (ERROR, retries + 1)]


def test_two_tasks_do_not_share_their_retries():
    tries, tasks = Tries(), (Task(), Task())
    assert [tries.count(task, 0, 1)[0] for task in tasks * 2] == [RETRY, RETRY, ERROR, ERROR]


def test_deaths_with_nothing_in_hand_count_until_an_answer_comes():
    tries = Tries()
    verdicts = [tries.count(None, answers, 1)[0] for answers in (0, 0, 0, 0, 0, 1, 1)]
    assert verdicts == [RETRY, ERROR, ERROR, GIVE_UP, GIVE_UP, RETRY, ERROR]


@pytest.mark.parametrize("seed", range(20))
def test_without_an_answer_any_run_of_deaths_ends_in_an_error(seed):
    rng, tries, tasks, retries = random.Random(seed), Tries(), [Task(), Task()], 3
    most = (len(tasks) * retries + 1) * (retries + 1)
    choices = rng.choices([*tasks, None], [1, 1, seed], k=most)
    assert {tries.count(task, 0, retries)[0] for task in choices} != {RETRY}
