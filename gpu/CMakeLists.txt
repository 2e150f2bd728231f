# The kernel library.
