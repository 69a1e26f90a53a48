"""Sessions that take raw readings and predict each target at each horizon, with no features to design.

A reading passes through `clock`, `screening`, `features` and `blend`, and is learned by `sums` and `solves`.
`stages` runs them in that order on the arrays of `state`, and `model` makes a session of it.
"""
