"""The settings, as people type them."""

import os
import warnings

import pytest

import torchfix
from torchfix._base import settings
from torchfix._contract import Fixes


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


@pytest.mark.parametrize(
    "text, seconds",
    [
        *[(" 2.5 ", 2.5), ("10s", 10), ("1e3", 1000), ("Off", 0), ("", None)],
        *[("30m", 1800), ("1.5H\r", 5400), ("10 Minutes", 600)],
    ],
)
def test_seconds_accept_what_people_type(read, text, seconds):
    found, told = read(GRACE_SECONDS=text)
    assert (found.grace, told) == (seconds, [])


@pytest.mark.parametrize("text, count", [(' "3"\r', 3), ("True", 1), ("Off", 0), ("", 0)])
def test_retries_accept_what_people_type(read, text, count):
    found, told = read(RETRIES=text)
    assert (found.retries, told) == (count, [])


@pytest.mark.parametrize(
    "text, path",
    [(' "/Logs/A b.jsonl"\r', "/Logs/A b.jsonl"), ("~/x", "/home/x"), (" Off", None), ("", None)],
)
def test_a_path_accepts_what_people_type(read, monkeypatch, text, path):
    monkeypatch.setenv("HOME" if os.name == "posix" else "USERPROFILE", "/home")
    found, told = read(LOG_FILE=text)
    assert (found.log_file, told) == (path and os.path.abspath(path), [])


def test_a_relative_path_stays_where_it_was_first(read, monkeypatch, tmp_path):
    for folder in (tmp_path, "/"):
        monkeypatch.chdir(folder)
        assert read(LOG_FILE="stays.jsonl")[0].log_file == str(tmp_path / "stays.jsonl")


@pytest.mark.parametrize(
    "name, text, valid",
    [
        ("DISABLE", "shutdwon", "interrupts, shutdown, pin_loop"),
        ("GRACE_SECONDS", "-1", "45s, 30m or 2h"),
        ("STALL_SECONDS", "nan", "45s, 30m or 2h"),
        *(("TIMEOUT_SECONDS", text, "45s, 30m or 2h") for text in ("500ms", "m", "1e308h")),
        *(("RETRIES", text, "whole number") for text in ("-1", "1.5", "twice", "\u00b2")),
        ("START_METHOD", "spwan", "fork, spawn, forkserver" if os.name == "posix" else "spawn"),
    ],
)
def test_a_bad_setting_gets_one_warning_and_the_default(read, name, text, valid):
    default, _ = read()
    found, (message,) = read(**{name: text})
    assert f"TORCHFIX_{name}={text!r}" in message and valid in message
    assert vars(found) == vars(default)


@pytest.mark.parametrize(
    "name, nearest",
    [
        ("TORCHFIX_RETRY", "RETRIES"),
        ("TORCHFIX_TIMEOUT", "TIMEOUT_SECONDS"),
        ("TORCHFIX_DISABLED", "DISABLE"),
        ("TORCH_FIX_LOG_FILE", "LOG_FILE"),
        pytest.param("torchfix_retries", "RETRIES", marks=pytest.mark.posix("lower-case names")),
    ],
)
def test_a_misspelt_name_gets_one_warning_with_the_nearest(read, monkeypatch, name, nearest):
    default, _ = read()
    monkeypatch.setenv(name, "1")
    found, (message,) = read()
    assert message.startswith(f"{name} is not") and message.endswith(f" TORCHFIX_{nearest}")
    assert vars(found) == vars(default)


def test_no_setting_is_taken_for_a_misspelt_one(read):
    names = {name[9:] for name in torchfix.status()["settings"]}
    assert len(names) > 5 and not read(DISABLE="", **dict.fromkeys(names, ""))[1]
