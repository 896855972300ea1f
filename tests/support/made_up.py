"""Made-up secrets. They are put together here, so that no scanner takes the tests for a leak."""

import hashlib


def secret(label, length=24):
    """Letters and digits of no known shape, which only a name can give away."""
    return ("q" + hashlib.sha512(label.encode()).hexdigest())[:length]


def token(prefix, length=36):
    return prefix + secret(prefix, length)


def leaks(text, *secrets):
    """Those of which the text has even the first half."""
    return [each for each in secrets if each[: len(each) // 2] in text]
