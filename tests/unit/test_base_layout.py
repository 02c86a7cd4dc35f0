"""Recognising a framework by its code."""

from torchfix._base import layout


def test_a_layout_is_known_by_names_inside_comprehensions():
    assert "Process" in layout.names_in((lambda m: [m.Process() for _ in "ab"]).__code__)
