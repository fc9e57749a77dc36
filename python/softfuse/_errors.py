class CommandError(Exception):
    """A failure that the user can mend. The command prints it as one line and exits with 1."""
