"""Every architecture of the installed Transformers, tiny and random, patched against eager."""
