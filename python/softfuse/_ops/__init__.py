"""The operations: a file for each family, with its public functions and their declarations."""
