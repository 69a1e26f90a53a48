"""The methods that keep a k x k matrix. Each file of a method begins with its rule."""

from tdserve.learning.algorithms.matrix import ilstd, lspe, lstd, preconditioned

METHODS = (*preconditioned.METHODS, lstd.METHOD, lspe.METHOD, ilstd.METHOD)
