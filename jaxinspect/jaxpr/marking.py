"""The former names, until their last users have moved."""

from ..compiled.annotation import annotate_node_ids

marked = annotate_node_ids
