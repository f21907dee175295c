"""Ids, and the buffered random bytes that they are made of."""

from concurrent.futures import ThreadPoolExecutor
from uuid import UUID

from bridge.store.ids import generate_id


def test_threads_get_distinct_version_7_ids_within_one_millisecond():
    with ThreadPoolExecutor(4) as executor:
        batches = executor.map(lambda _: [generate_id(1_800_000_000) for _ in range(1000)], range(4))
        ids = {UUID(text) for batch in batches for text in batch}
    assert len(ids) == 4000
    assert {each.version for each in ids} == {7}
