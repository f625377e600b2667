"""The only package that reads flags and the environment, prints tables, and exits."""
