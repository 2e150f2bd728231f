# The fuzzer.
