"""The O(k) update rules, each as its paper gives it, with the importance ratio rho added.

g is the transition's discount, delta = r + g theta.phi_next - theta.phi, and S the soft threshold. Each feature has its
own step sizes and penalty, which are the same for all where they are given.
"""

from typing import NamedTuple

from tdserve.learning.algorithms.stepping import soft_threshold
from tdserve.learning.kernels.jit import Floats, inlined


class Vectors(NamedTuple):
    theta: Floats
    w: Floats
    phi: Floats
    phi_next: Floats
    z: Floats  # the trace, with this transition in it
    rate: Floats  # each feature's factor on alpha
    w_rate: Floats  # and on beta
    eta: Floats
    y: Floats  # dual averaging's sum of the steps
    threshold: Floats  # and of the thresholds


class Step(NamedTuple):
    """The scalars of one transition, all from before its update."""

    alpha: float
    beta: float
    w_keep: float  # 1 - beta w_decay; w_decay is 1 in GTD, a setting in TDRC, and otherwise 0
    rho: float
    g: float
    trace_decay: float
    delta: float
    phi_w: float
    z_w: float
    drift: float  # theta.phi, less the last transition's theta.phi_next


# The rules of one step (Meyer, Shen, Diepold). With eta = 0 they are TD(0), GTD, GTD2 and TDC.


@inlined
def l1td(v: Vectors, t: Step) -> None:
    """Painter-Wakefield, Parr 2012."""
    for j in range(len(v.theta)):
        alpha = t.alpha * v.rate[j]
        v.theta[j] = soft_threshold(v.theta[j] + alpha * t.rho * t.delta * v.phi[j], alpha * v.eta[j])


@inlined
def gtd_ist(v: Vectors, t: Step) -> None:
    """The paper calls this w u."""
    for j in range(len(v.theta)):
        alpha, beta, phi = t.alpha * v.rate[j], t.beta * v.w_rate[j], v.phi[j]
        step = t.rho * t.phi_w * (phi - t.g * v.phi_next[j])
        v.theta[j] = soft_threshold(v.theta[j] + alpha * step, alpha * v.eta[j])
        v.w[j] = t.w_keep * v.w[j] + beta * t.rho * t.delta * phi


@inlined
def gtd2_ist(v: Vectors, t: Step) -> None:
    for j in range(len(v.theta)):
        alpha, beta, phi = t.alpha * v.rate[j], t.beta * v.rate[j], v.phi[j]
        step = t.rho * t.phi_w * (phi - t.g * v.phi_next[j])
        v.theta[j] = soft_threshold(v.theta[j] + alpha * step, alpha * v.eta[j])
        v.w[j] += beta * (t.rho * t.delta - t.phi_w) * phi


@inlined
def tdc_ist(v: Vectors, t: Step) -> None:
    for j in range(len(v.theta)):
        alpha, beta, phi = t.alpha * v.rate[j], t.beta * v.rate[j], v.phi[j]
        step = t.rho * t.delta * phi - t.rho * t.g * t.phi_w * v.phi_next[j]
        v.theta[j] = soft_threshold(v.theta[j] + alpha * step, alpha * v.eta[j])
        v.w[j] = t.w_keep * v.w[j] + beta * (t.rho * t.delta - t.phi_w) * phi


# The rules with a trace.


@inlined
def td(v: Vectors, t: Step) -> None:
    """TD(lambda) (Sutton 1988), and emphatic TD(lambda), whose trace has the emphasis in it."""
    for j in range(len(v.theta)):
        v.theta[j] += t.alpha * v.rate[j] * t.delta * v.z[j]


@inlined
def true_online_td(v: Vectors, t: Step) -> None:
    """van Seijen, Sutton 2014. The dutch trace has the step size in it."""
    for j in range(len(v.theta)):
        v.theta[j] += t.delta * v.z[j] + t.drift * (v.z[j] - t.alpha * t.rho * v.phi[j])


@inlined
def gtd2(v: Vectors, t: Step) -> None:
    """Sutton et al. 2009, with a trace."""
    for j in range(len(v.theta)):
        alpha, beta, phi = t.alpha * v.rate[j], t.beta * v.rate[j], v.phi[j]
        v.theta[j] += alpha * (t.phi_w * phi - t.g * (1 - t.trace_decay) * t.z_w * v.phi_next[j])
        v.w[j] += beta * (t.delta * v.z[j] - t.phi_w * phi)


@inlined
def tdc(v: Vectors, t: Step) -> None:
    """Maei 2011, and TDRC (Ghiassian et al. 2020)."""
    for j in range(len(v.theta)):
        alpha, beta, z = t.alpha * v.rate[j], t.beta * v.rate[j], v.z[j]
        v.theta[j] += alpha * (t.delta * z - t.g * (1 - t.trace_decay) * t.z_w * v.phi_next[j])
        v.w[j] = t.w_keep * v.w[j] + beta * (t.delta * z - t.phi_w * v.phi[j])


# With dual averaging (Xiao 2010): the steps and the thresholds are summed apart, so a useless weight is exactly zero.


@inlined
def tdc_rda(v: Vectors, t: Step) -> None:
    for j in range(len(v.theta)):
        alpha, beta, phi = t.alpha * v.rate[j], t.beta * v.rate[j], v.phi[j]
        v.y[j] += alpha * (t.rho * t.delta * phi - t.rho * t.g * t.phi_w * v.phi_next[j])
        v.w[j] = t.w_keep * v.w[j] + beta * (t.rho * t.delta - t.phi_w) * phi
    _threshold_the_sum(v, t)


@inlined
def gtd2_rda(v: Vectors, t: Step) -> None:
    for j in range(len(v.theta)):
        alpha, beta, phi = t.alpha * v.rate[j], t.beta * v.rate[j], v.phi[j]
        v.y[j] += alpha * t.rho * t.phi_w * (phi - t.g * v.phi_next[j])
        v.w[j] += beta * (t.rho * t.delta - t.phi_w) * phi
    _threshold_the_sum(v, t)


@inlined
def _threshold_the_sum(v: Vectors, t: Step) -> None:
    for j in range(len(v.theta)):
        v.threshold[j] += t.alpha * v.rate[j] * v.eta[j]
        v.theta[j] = soft_threshold(v.y[j], v.threshold[j])


# A kernel cannot be given a function and still be cached, so it is given the rule's number.
L1TD, GTD_IST, GTD2_IST, TDC_IST, TD, TRUE_ONLINE_TD, GTD2, TDC, TDC_RDA, GTD2_RDA = range(10)
WITH_TRACE = (TD, TRUE_ONLINE_TD, GTD2, TDC)
GTD2_FORMS = (GTD2_IST, GTD2, GTD2_RDA)


@inlined
def apply(rule: int, v: Vectors, t: Step) -> None:
    if rule == L1TD:
        l1td(v, t)
    elif rule == GTD_IST:
        gtd_ist(v, t)
    elif rule == GTD2_IST:
        gtd2_ist(v, t)
    elif rule == TDC_IST:
        tdc_ist(v, t)
    elif rule == TD:
        td(v, t)
    elif rule == TRUE_ONLINE_TD:
        true_online_td(v, t)
    elif rule == GTD2:
        gtd2(v, t)
    elif rule == TDC:
        tdc(v, t)
    elif rule == TDC_RDA:
        tdc_rda(v, t)
    else:
        gtd2_rda(v, t)
