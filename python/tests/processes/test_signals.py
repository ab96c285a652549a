"""Ctrl-C, and the name deep_ep."""

import signal
import time


def test_ctrl_c_ends_a_wait_and_a_handler_that_returns_does_not(start):
    waiter, idler = start(
        """
        buffer, x = eb.Buffer(device=device), torch.ones(4, device=device)
        if rank == 0:
            signal.signal(signal.SIGUSR1, lambda *_: say("handled", buffer.check()))
            try:
                say("waiting")
                buffer.all_reduce(x)
                buffer.synchronize()
            except KeyboardInterrupt:
                say("interrupted")
        else:
            sys.stdin.readline()
            try:
                buffer.all_reduce(x)
                buffer.synchronize()
            except eb.errors.AbortedError as error:
                say("aborted by", error.rank)
        buffer.recover()
        say(buffer.all_reduce(x.fill_(1)).sum().item())
        """,
        [0, 1],
        2,
    )
    assert waiter.heard() == "waiting"
    time.sleep(0.3)
    waiter.send_signal(signal.SIGUSR1)
    assert waiter.heard() == "handled None"
    waiter.send_signal(signal.SIGINT)
    assert waiter.heard() == "interrupted"
    assert idler.last_words() == "aborted by 0\n8.0"
    assert waiter.last_words() == "8.0"


def test_ctrl_c_ends_a_set_up_and_install_is_opt_in(start):
    (alone,) = start(
        """
        import importlib.util
        import elastic_buffer.deep_ep as ours
        assert "deep_ep" not in sys.modules
        ours.install()
        ours.install()
        from deep_ep import ElasticBuffer
        assert ElasticBuffer is ours.ElasticBuffer and importlib.util.find_spec("deep_ep")
        sys.modules["deep_ep"] = os
        try:
            ours.install()
        except eb.errors.UnsupportedError:
            say("waiting")
        try:
            eb.Buffer(device=device)
        except KeyboardInterrupt:
            say("interrupted")
        """,
        [0],
        2,
    )
    assert alone.heard() == "waiting"
    time.sleep(0.3)
    alone.send_signal(signal.SIGINT)
    assert alone.last_words() == "interrupted"
