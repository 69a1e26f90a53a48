"""The methods that solve an l1-penalised problem over all the data."""

from tdserve.learning.algorithms.l1 import lars_td, td_ist

METHODS = (td_ist.METHOD, lars_td.METHOD)
