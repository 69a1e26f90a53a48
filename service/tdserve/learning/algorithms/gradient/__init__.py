"""The methods that take O(k) time and memory a step. Begin with `rules`."""

from typing import Any

from tdserve.learning.algorithms.base import Method, Task
from tdserve.learning.algorithms.gradient import rules
from tdserve.learning.algorithms.gradient.algorithm import Gradient, ManyRewards, Rules
from tdserve.learning.algorithms.stepping import MEYER

_TD, _TDC = Rules(rules.L1TD, rules.TD), Rules(rules.TDC_IST, rules.TDC)
_GTD, _GTD2 = Rules(rules.GTD_IST), Rules(rules.GTD2_IST, rules.GTD2)
_W, _TRACE, _L1 = {"beta": "auto"}, {"trace_decay": 0.0}, {"eta": "auto"}


def _method(name: str, forms: Rules, settings: dict[str, Any], summary: str, citation: str) -> Method:
    def build(task: Task) -> Gradient:
        return (Gradient if task.rewards == 1 else ManyRewards)(task, forms)

    defaults, is_td = {"alpha": "auto", **settings, "theta0": None}, forms.traced == rules.TD
    return Method(name, summary, citation, build, defaults, shares_rewards=lambda _: is_td)


METHODS = (
    _method("td", _TD, _TRACE, "TD(lambda); may diverge off-policy", "Sutton 1988"),
    _method("gtd", _GTD, _W, "Gradient descent on the expected TD update's norm", "Sutton, Szepesvari, Maei 2008"),
    _method("gtd2", _GTD2, _W | _TRACE, "Descent on the projected Bellman error", "Sutton et al. 2009"),
    _method("tdc", _TDC, _W | _TRACE, "TD with a gradient correction", "Sutton et al. 2009; Maei 2011"),
    _method("gtd-ist", _GTD, _W | _L1, "GTD with a soft threshold after each step", MEYER),
    _method("gtd2-ist", _GTD2, _W | _L1, "GTD2 with a soft threshold after each step", MEYER),
    _method("tdc-ist", _TDC, _W | _L1, "TDC with a soft threshold after each step", MEYER),
    _method("l1td", Rules(rules.L1TD), _L1, "TD with a soft threshold after each step", "Painter-Wakefield, Parr 2012"),
    _method(
        "tdc-rda", Rules(rules.TDC_RDA), _W | _L1 | {"w_decay": 0.0},
        "TDC with dual averaging, which leaves useless weights at exactly zero", "Sutton et al. 2009; Xiao 2010",
    ),
    _method("tdrc", _TDC, _W | _TRACE | {"w_decay": 1.0}, "TDC whose correction decays", "Ghiassian et al. 2020"),
    _method("etd", Rules(rules.TD, rules.TD, True), _TRACE, "Emphatic TD(lambda)", "Sutton, Mahmood, White 2016"),
    _method(
        "true-online-td", Rules(rules.TRUE_ONLINE_TD), {"alpha": None} | _TRACE,
        "TD(lambda) that matches the online forward view; needs alpha", "van Seijen, Sutton 2014",
    ),
)  # fmt: skip
