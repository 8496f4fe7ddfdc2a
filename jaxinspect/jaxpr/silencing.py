"""The former names, until their last users have moved."""

from .side_effects import RecordedCallback as RecordedCallback
