"""How well each prediction is learning, at a bounded cost for each transition."""
