"""The events, under the other name by which callers import them."""

from ._events import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap"]
