"""The kernels where each rank of a process group has a slice of the classes or keys."""
