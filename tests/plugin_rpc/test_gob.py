from random import Random

import pytest

from plugin_rpc import gob
from plugin_rpc.errors import WireError
from plugin_rpc.limits import MAX_GOB_DEPTH, MAX_GOB_TYPES, MAX_GOB_VALUES, MAX_MESSAGE_BYTES
from tests.support import plugin_captures


def decode_chunks(*chunks):
    decoder = gob.Decoder()
    return [value for chunk in chunks for value in decoder.receive_data(chunk)]


@pytest.mark.parametrize("name", plugin_captures.NETRPC)
def test_decoder_matches_go_captures(name):
    for stream in plugin_captures.load_capture(f"{name}.gob"):
        assert decode_chunks(plugin_captures.get_stream_bytes(stream)) == plugin_captures.get_stream_values(
            stream
        )


def test_input_may_be_split_at_every_offset():
    for stream in plugin_captures.load_capture("netrpc-new.gob"):
        data = plugin_captures.get_stream_bytes(stream)
        assert decode_chunks(
            *(data[offset : offset + 1] for offset in range(len(data)))
        ) == plugin_captures.get_stream_values(stream)


@pytest.mark.parametrize(
    ("kind", "value", "expected_hex"),
    [
        (gob.UINT, 1, "03060001"),
        (gob.UINT, 256, "050600fe0100"),
        (gob.INT, -3, "03040005"),
        (gob.BOOL, True, "03020001"),
        (gob.STRING, "broker", "090c000662726f6b6572"),
    ],
)
def test_encoder_output_matches_go(kind, value, expected_hex):
    assert gob.Encoder().encode(kind, value).hex() == expected_hex


def generate_type(random, depth=0):
    """Return a random gob type and a function that generates non-zero values of it."""
    variant = random.randrange(7 if depth < 3 else 4)
    if variant < 4:
        return [
            (gob.BOOL, lambda: True),
            (gob.UINT, lambda: random.getrandbits(random.randint(1, 64)) or 1),
            (gob.INT, lambda: random.getrandbits(random.randint(1, 63)) * random.choice([1, -1]) or -(2**63)),
            (gob.STRING, lambda: "".join(random.choices("a\x00é🙂", k=random.choice([1, 40, 300])))),
        ][variant]
    kind, generate_value = generate_type(random, depth + 1)
    if variant == 4:
        return gob.Slice(kind), lambda: [generate_value() for _ in range(random.randint(1, 3))]
    if variant == 5:
        return gob.Map(gob.STRING, kind), lambda: {
            str(key): generate_value() for key in range(random.randint(1, 3))
        }
    fields = {name: generate_type(random, depth + 1) for name in ("A", "self", "C")}
    return (
        gob.Struct(**{name: kind for name, (kind, _) in fields.items()}),
        lambda: {name: fields[name][1]() for name in random.sample(list(fields), random.randint(1, 3))},
    )


def test_random_values_round_trip():
    random = Random(1)
    for _ in range(200):
        encoder = gob.Encoder()
        sent = [
            (kind, generate_value()) for kind, generate_value in [generate_type(random) for _ in range(3)] * 2
        ]
        data = b"".join(encoder.encode(kind, value) for kind, value in sent)
        split_offset = random.randrange(len(data))
        assert decode_chunks(data[:split_offset], data[split_offset:]) == [value for _, value in sent]


def test_corrupt_input_raises_only_wire_errors():
    random = Random(2)
    data = max(map(plugin_captures.get_stream_bytes, plugin_captures.load_capture("netrpc-new.gob")), key=len)
    error_count = 0
    for _ in range(1000):
        try:
            decode_chunks(plugin_captures.corrupt_bytes(data, random))
        except WireError:
            error_count += 1
    assert error_count > 300


def test_a_map_with_struct_keys_can_be_skipped():
    class Key(dict):
        __hash__ = object.__hash__

    kind = gob.Struct(Skipped=gob.Map(gob.Struct(N=gob.INT), gob.BOOL), Expected=gob.STRING)
    [value] = decode_chunks(gob.Encoder().encode(kind, {"Skipped": {Key(N=1): True}, "Expected": "this"}))
    assert value["Expected"] == "this"


def encode_nested_slices(depth):
    kind, value = gob.INT, 1
    for _ in range(depth):
        kind, value = gob.Slice(kind), [value]
    return gob.Encoder().encode(kind, value)


def encode_distinct_types(count):
    encoder = gob.Encoder()
    return b"".join(encoder.encode(gob.Struct(), {}) for _ in range(count))


def encode_bool_slice(count):
    return gob.Encoder().encode(gob.Slice(gob.BOOL), [True] * (count - 1))


@pytest.mark.parametrize(
    ("build", "limit"),
    [
        (encode_nested_slices, MAX_GOB_DEPTH),
        (encode_distinct_types, MAX_GOB_TYPES),
        (encode_bool_slice, MAX_GOB_VALUES),
    ],
)
def test_limits_are_exact(build, limit):
    assert decode_chunks(build(limit))
    with pytest.raises(WireError, match=f"over {limit}"):
        decode_chunks(build(limit + 1))


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"\xfc" + (MAX_MESSAGE_BYTES + 1).to_bytes(4), "over the limit"),
        (gob.Encoder().encode(gob.Struct(**{"x" * 20_000: gob.INT}), {}), "definition is over"),
        (encode_distinct_types(1) * 2, "already defined"),
        (b"\x80", "malformed length"),
        (b"\x00", "ends inside"),
        (bytes.fromhex("030c0005"), "ends inside"),
        (bytes.fromhex("0406000100"), "bytes after"),
        (bytes.fromhex("04ff820000"), "undefined"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_input_error_states_the_cause(data, reason):
    with pytest.raises(WireError, match=reason):
        decode_chunks(data)
