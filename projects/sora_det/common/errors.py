"""The one exception for mistakes that a user can put right."""

from sora_det.common.names import for_terminal


class UserError(Exception):
    """Bad input. The message names the file or argument, the cause and the fix.

    Commands print it without a traceback and exit with status 2.
    """

    def __str__(self) -> str:
        """Messages quote names out of users' files, and end up in a terminal."""
        return for_terminal(super().__str__())
