"""Writes a binary value as plain JSON with its dtypes beside it, for a file that must stay JSON.

The dtypes are written as spaces and tabs, which may follow any JSON on its line. So a reader that knows nothing of them
sees only the JSON. They say where in the JSON each array is, and with that the binary value can be built again.
"""

import msgspec

from paceq.values import parts
from paceq.values.codec import decode, json_of_part
from paceq.values.parts import HOLE, Part

_Place = tuple[int, int, str, tuple[int, ...]]  # An array's first byte in the JSON, its length, dtype and shape.

_BITS_TO_SPACES = bytes.maketrans(b"01", b" \t")
_SPACES_TO_BITS = bytes.maketrans(b" \t", b"01")


def take_apart(data: bytes) -> tuple[bytes, bytes]:
    """Return a stored value's JSON, and the white space that holds its dtypes. That is empty if it has no array."""
    if not parts.is_binary(data):
        return data, b""
    outline, found = parts.split(data)
    first, *rest = outline.split(HOLE)
    json = bytearray(first)
    places: list[_Place] = []
    for part, after in zip(found, rest, strict=True):
        cells = json_of_part(part)
        if part.dtype:
            places.append((len(json), len(cells), part.dtype, part.shape))
        json += cells + after
    # The first bit of a list in MessagePack is 1, so there is no leading zero for the number to lose.
    bits = f"{int.from_bytes(msgspec.msgpack.encode(places)):b}" if places else ""
    return bytes(json), bits.encode().translate(_BITS_TO_SPACES)


def put_together(json: bytes, spaces: bytes) -> bytes:
    """Undo `take_apart`. Base64 stays as it is, since an annotation is enough to restore it."""
    if not spaces:
        return json
    packed = int(spaces.translate(_SPACES_TO_BITS), 2).to_bytes(len(spaces) // 8)
    between, found, end = [], [], 0
    for start, length, dtype, shape in msgspec.msgpack.decode(packed, type=list[_Place]):
        between.append(json[end:start])
        end = start + length
        found.append(Part.from_lists(dtype, shape, decode(json[start:end])))
    return parts.join(HOLE.join([*between, json[end:]]), found)
