"""Recognising a framework by its code."""

from torchfix._base import frames


def test_a_layout_is_known_by_names_inside_comprehensions():
    assert "Process" in frames.names_in((lambda m: [m.Process() for _ in "ab"]).__code__)
