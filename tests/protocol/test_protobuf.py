import pytest
from a2a.types import a2a_pb2

from bridge.protocol.errors import InvalidRequest
from bridge.protocol.protobuf import from_protobuf, to_protobuf


@pytest.mark.parametrize("data", [[1] * 100, {"a": [[None] * 49], "b": dict.fromkeys(map(str, range(48)))}])
def test_members_of_lists_and_maps_are_counted_before_conversion(data):
    encoded = to_protobuf(a2a_pb2.Part, {"data": data})
    assert from_protobuf(a2a_pb2.Part, encoded, 100) == {"data": data}
    with pytest.raises(InvalidRequest, match="too many values"):
        from_protobuf(a2a_pb2.Part, encoded, 99)
