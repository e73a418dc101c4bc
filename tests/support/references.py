"""The part of the audit that matches references with the payloads that are stored apart."""

import msgspec

decode = msgspec.msgpack.decode


def check_references(data, expiring):
    """Each reference has its bytes, and all bytes have one reference. `expiring` is the set of keys with a TTL."""
    batches = {id.decode(): decode(record) for id, record in pairs(data.get("batches", []))}
    live = {id for id, batch in batches.items() if not batch.get("deleted")}
    stored, unfinished, finished = {}, [], []
    for key, value in data.items():
        family, _, id = key.partition(":")
        if family == "payload":
            stored[id, None] = len(value)
        elif family == "payloads" and id in live:
            stored |= {(name.decode(), id): len(payload) for name, payload in pairs(value)}
            assert (key in expiring) == (f"outcomes:{id}" in expiring)
        elif family == "payloads":
            assert key in expiring, "the payloads of a deleted batch must go"
        elif family in ("entries", "held"):
            unfinished += [decode(entry)[-1] for entry in value[1::2] if entry]
        elif family in ("waiting", "later"):  # A batch's lane holds entries, and any other holds ids.
            unfinished += [decode(member)[-1] for member in value if member.startswith(b"\x97")]
        elif family in ("done", "outcomes"):
            for _, entry, result, *_ in map(decode, [value] if family == "done" else value[1::2]):
                finished += [entry[-1], *result[3:]]

    wanted = {}
    for payloads, expires in ((unfinished, False), (finished, True)):
        for name, size, batch, _ in (payload for payload in payloads if isinstance(payload, list)):
            assert batch or (f"payload:{name}" in expiring) == expires
            if batch is None or batch in live:
                assert (name, batch) not in wanted
                wanted[name, batch] = size
    assert stored == wanted


def pairs(flat):
    return zip(flat[::2], flat[1::2], strict=True)
