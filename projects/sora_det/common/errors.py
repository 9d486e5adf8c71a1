"""The one exception for mistakes that a user can put right."""


class UserError(Exception):
    """Bad input. The message names the file or argument, the cause and the fix.

    Commands print it without a traceback and exit with status 2.
    """
