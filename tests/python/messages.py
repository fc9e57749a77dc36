"""What the commands print."""


def error_line(capsys):
    """There is just one, besides the note of a machine that has no GPU."""
    lines = capsys.readouterr().err.splitlines()
    [line] = [each for each in lines if not each.startswith("softfuse: using the CPU")]
    return line
