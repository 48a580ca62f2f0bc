"""The one exception that the command reports without a traceback."""


class SoagError(Exception):
    """Something the user can put right. The message names the cause."""
