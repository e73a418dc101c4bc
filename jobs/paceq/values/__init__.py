"""How arguments and results become JSON, and come back as their annotated types."""

from paceq.values.codec import (
    MAX_BYTES,
    MAX_DEPTH,
    brief,
    canonical,
    decode,
    encodable,
    encode,
    has_labels,
    is_model,
    is_struct,
    plain,
    reason,
    simplify,
    sorted_json,
    strict,
)

__all__ = [
    "MAX_BYTES",
    "MAX_DEPTH",
    "brief",
    "canonical",
    "decode",
    "encodable",
    "encode",
    "has_labels",
    "is_model",
    "is_struct",
    "plain",
    "reason",
    "simplify",
    "sorted_json",
    "strict",
]
