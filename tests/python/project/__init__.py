"""The build, the examples, the benchmark and the layout of the tests."""
