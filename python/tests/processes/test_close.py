"""A rank that ends while another of its threads waits."""

import pytest

# On a GPU both of rank 0's threads use the default stream.
SENDS_AND_WAITS = """
buffer = eb.Buffer(device=device, pipeline=eb.Pipeline(64, 4), transport=transport)
values, inbox = torch.arange(4, device=device), torch.full((3,), 7, device=device)
if rank == 1:
    input()
    for slot in inbox:
        buffer.pp_recv(slot, 0)
    buffer.synchronize()
    say(inbox.tolist())
    sys.exit()
for value in values[:3]:
    buffer.pp_send(value, 1)
buffer.synchronize()
errors, has_returned = [], threading.Event()
def wait():
    buffer.pp_recv(inbox, 1, no_deadline=True)
    has_returned.set()
    buffer.synchronize()
waiter = threading.Thread(target=lambda: errors.append(failure_of(wait)), daemon=True)
waiter.start()
while not any("pp_recv" in call for call in buffer.history()):
    time.sleep(0.01)
"""


def check_delivery(receiver):
    receiver.tell()
    assert receiver.last_words() == "[0, 1, 2]"


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_close_ends_the_wait_and_loses_no_completed_send(start, transport):
    ending = "buffer.close(); waiter.join(); say(errors[0].kind)"
    sender, receiver = start(SENDS_AND_WAITS + ending, [0, 1], 2, transport=transport)
    assert sender.last_words() in ("Aborted", "Closed")
    check_delivery(receiver)


def test_close_ends_a_wait_for_a_message_of_any_size(start):
    program = SENDS_AND_WAITS.replace("transport=transport", "messages_bytes=1 << 20")
    program = program.replace("pp_recv", "recv").replace("pp_send", "send")
    ending = "buffer.close(); waiter.join(); say(errors[0].kind)"
    sender, receiver = start(program + ending, [0, 1], 2)
    assert sender.last_words() in ("Aborted", "Closed")
    check_delivery(receiver)


def test_exit_loses_no_completed_send(start):
    sender, receiver = start(SENDS_AND_WAITS + "say(errors)", [0, 1], 2, transport="auto")
    assert sender.last_words() == "[]"
    check_delivery(receiver)


def test_close_reports_a_send_that_is_queued_behind_the_wait(start, gpu):
    ending = "has_returned.wait(); buffer.pp_send(values[3], 1); say(failure_of(buffer.close))"
    sender, receiver = start(SENDS_AND_WAITS + ending, [0, 1], 2, transport="auto")
    assert "behind another thread's receive" in sender.last_words()
    check_delivery(receiver)


def test_a_rank_that_has_left_closes_without_an_error(start):
    ranks = start(
        """
        with eb.Buffer(device=device) as buffer:
            say(buffer.change(remove=[1]).active)
        """,
        [0, 1],
        2,
    )
    assert [rank.last_words() for rank in ranks] == ["[0]"] * 2
