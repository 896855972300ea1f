"""Operators' kill switches, resolved once when a capture starts."""

from marey.capture.knobs import set_provider

__all__ = ["set_provider"]
