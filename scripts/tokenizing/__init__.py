"""The parts of make_tokens.py."""


class InputError(Exception):
    """What the user can mend. The message gives the place and the cause."""
