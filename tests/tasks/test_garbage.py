"""A finished turn is freed by reference counting."""

import gc
import weakref


def test_a_finished_turn_is_in_no_reference_cycle(bridge):
    gc.disable()
    try:
        bridge.send_message("hello")
        bridge.finish_turn()
        turn = weakref.ref(bridge.turns.pop())
        assert turn() is None
    finally:
        gc.enable()
