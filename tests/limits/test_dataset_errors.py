"""A dataset's error reaches `next()` with its type's name, its text and its traceback."""

import pickle
import sys
import traceback

import pytest
from support import RELEASE, Calls, allow_pinning, first, fix, job, parity

from torchfix._doctor.parts import loader, say


class TwoArguments(Exception):
    def __init__(self, status, reason):
        super().__init__(f"{status} {reason}")


class WantsNumber(Exception):
    def __init__(self, status):
        super().__init__(f"{int(status)} bucket is busy")


class HasMessage(Exception):
    message = "bucket is busy"

    def __init__(self):
        super().__init__(self.message)


class DropsText(Exception):
    def __init__(self, bucket):
        super().__init__("bucket is busy" if bucket == 7 else "unknown")


class ReadsArgument(Exception):
    def __str__(self):
        return self.args[0]["reason"]


class TakesText(ValueError):
    pass


def made_in_the_worker():
    kind = type("OnlyThere", (OSError,), {"__module__": __name__})
    setattr(sys.modules[__name__], kind.__name__, kind)
    return kind("bucket is busy")


ERRORS = {
    "TwoArguments": (lambda: TwoArguments(503, "bucket is busy"), RuntimeError),
    "WantsNumber": (lambda: WantsNumber(503), RuntimeError),
    "HasMessage": (HasMessage, RuntimeError),
    "UnicodeDecodeError": (
        lambda: UnicodeDecodeError("a", b"b", 0, 1, "bucket is busy"),
        RuntimeError,
    ),
    "DropsText": (lambda: DropsText(7), DropsText),
    "ReadsArgument": (lambda: ReadsArgument({"reason": "bucket is busy"}), ReadsArgument),
    "OnlyThere": (made_in_the_worker, OSError),
}
USUAL = [KeyError("a"), TakesText("a"), TypeError("a"), FileNotFoundError(2, "a"), IndexError()]


def fetches(index):
    if index < len(ERRORS):
        raise list(ERRORS.values())[index][0]()
    return index


@fix("1")
@job
@pytest.mark.parametrize("pin", [False, True])
def test_each_keeps_its_name_text_and_traceback(pin):
    allow_pinning()
    batches = iter(loader(Calls(len(ERRORS) + 1, fetches), collate_fn=first, pin_memory=pin))
    for name, (_, kind) in ERRORS.items():
        with pytest.raises(kind) as caught:
            next(batches)
        error = caught.value
        text = str(error.__cause__ if name == kind.__name__ else error)
        assert f"{name}: " in text and text.endswith("bucket is busy\n") and "in fetches" in text
    assert list(batches) == [len(ERRORS)]


def raises_two_arguments(index):
    raise TwoArguments(503, "bucket is busy")


@parity
def test_a_handler_that_catches_stocks_error_still_does():
    stocks = TypeError if RELEASE < (1, 10) else RuntimeError
    try:
        list(loader(Calls(1, raises_two_arguments)))
    except stocks as error:
        say(str(pickle.loads(pickle.dumps(error))) == str(error))


def raises_usual(index):
    raise USUAL[index]


@parity
def test_an_error_that_survives_on_stock_is_the_same():
    batches = iter(loader(Calls(len(USUAL), raises_usual)))
    for _ in USUAL:
        with pytest.raises(Exception) as caught:
            next(batches)
        error = caught.value
        say(ascii(traceback.format_exception_only(type(error), error)), error.__cause__)


def raises_value_error(index):
    raise ValueError("bad sample")


@parity
def test_the_last_line_of_the_traceback_is_the_error_itself():
    try:
        list(loader(Calls(1, raises_value_error)))
    except ValueError:
        say(traceback.format_exc().strip().splitlines()[-1])
