"""The settings, as people type them."""

import warnings

import pytest

from torchfix._base import settings
from torchfix._base.config import Fixes


def test_each_name_of_a_fix_has_a_field():
    assert Fixes._fields == settings.FIXES


@pytest.fixture
def read(monkeypatch):
    def read(**variables):
        monkeypatch.setenv("_TORCHFIX_WARNED", "")
        for name, value in variables.items():
            monkeypatch.setenv(f"TORCHFIX_{name}", value)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            settings.Settings()
            return settings.Settings(), [str(warning.message) for warning in caught]

    return read


@pytest.mark.parametrize("text", ["1", "true", " Yes ", "ON", "all", "0", "off", "No", "", " "])
def test_disable_accepts_what_people_type(read, text):
    found, told = read(DISABLE=text)
    assert not told
    assert bool(found.fixes) == (text in ("0", "off", "No", "", " "))


@pytest.mark.parametrize("text, seconds", [(" 2.5 ", 2.5), ("10s", 10), ("Off", 0), ("", 5)])
def test_seconds_accept_what_people_type(read, text, seconds):
    found, told = read(GRACE_SECONDS=text)
    assert (found.grace, told) == (seconds, [])


@pytest.mark.parametrize(
    "name, text, valid",
    [
        ("DISABLE", "shutdwon", "interrupts, shutdown, pin_loop"),
        ("GRACE_SECONDS", "-1", "number of seconds"),
        ("STALL_SECONDS", "nan", "number of seconds"),
        ("START_METHOD", "spwan", "fork, spawn, forkserver"),
    ],
)
def test_a_bad_setting_gets_one_warning_and_the_default(read, name, text, valid):
    default, _ = read()
    found, (message,) = read(**{name: text})
    assert f"TORCHFIX_{name}={text!r}" in message and valid in message
    assert vars(found) == vars(default)
