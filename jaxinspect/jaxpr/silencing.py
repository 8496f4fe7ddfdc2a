"""The former names, until their last users have moved."""

from ..hooks.replaying import replaying as replaying
from .side_effects import RecordedCallback as RecordedCallback
