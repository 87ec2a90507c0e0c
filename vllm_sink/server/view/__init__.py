"""What a chat's model sees: which messages are rendered, and how much of them is pinned.

`choice.choose_view` decides it from the messages and the settings alone, so every replica decides alike and
nothing is kept between turns. This folder knows no template and no route: a `Ruler` measures for it.
"""
