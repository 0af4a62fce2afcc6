"""The parts of make_tokens.py."""


class InputError(Exception):
    """What the user can fix. The message gives the place and the cause."""
