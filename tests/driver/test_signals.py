import signal
import time

import pytest

from sparkdl_sync.driver.stopping import Signals


def test_a_doubled_ctrl_c_asks_for_a_stop_and_a_later_one_interrupts(monkeypatch):
    now = 100.0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    signals = Signals()
    handler = signal.getsignal(signal.SIGINT)
    with signals.caught():
        try:
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            pytest.fail("One Ctrl-C, delivered twice, interrupted before the checkpoint.")
        assert signals.first is signal.SIGINT
        now += 1
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    assert signal.getsignal(signal.SIGINT) is handler
