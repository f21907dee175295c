from bridge.scheduling.backoff import Backoff


def test_delays_double_up_to_the_maximum():
    backoff = Backoff(2, 20)
    assert [backoff.get_retry_delay(count) for count in (0, 1, 2, 3, 4, 10**9)] == [2, 4, 8, 16, 20, 20]
    assert [backoff.get_next_delay(delay) for delay in (0, 3, 15)] == [2, 6, 20]
