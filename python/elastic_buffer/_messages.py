"""The messages of a `Buffer`: to any peer, and to its pipeline peers."""

from collections.abc import Sequence

import torch

from ._device import ANY
from ._operations import Operations
from ._refusals import local


class Messages(Operations):
    """Each peer and direction is first in, first out. A bad argument changes nothing."""

    @local
    def send(self, tensor: torch.Tensor, dst: int, *, num_sms: int | None = None) -> None:
        """Sends a tensor of any size to any rank. A large one waits for the receiver."""
        self._native.send(self._device.borrow(tensor), dst, self._device.options(num_sms))

    @local
    def recv(
        self,
        tensor: torch.Tensor,
        src: int,
        *,
        no_deadline: bool = False,
        num_sms: int | None = None,
    ) -> None:
        """Receives a rank's next `send`. If that has another number of bytes, the buffer fails."""
        options = self._device.options(num_sms, None, no_deadline)
        self._native.recv(self._device.borrow(tensor), src, options)

    @local
    def send_recv_batch(
        self,
        sends: Sequence[tuple[torch.Tensor, int]],
        recvs: Sequence[tuple[torch.Tensor, int]],
        *,
        no_deadline: bool = False,
        num_sms: int | None = None,
    ) -> None:
        """Sends and receives that progress together. Each is a tensor and its peer."""
        borrow = self._device.borrow
        self._native.send_recv_batch(
            [(borrow(tensor, ANY, "a sent tensor"), dst) for tensor, dst in sends],
            [(borrow(tensor, ANY, "a received tensor"), src) for tensor, src in recvs],
            self._device.options(num_sms, None, no_deadline),
        )

    @local
    def completed_messages(self, peer: int) -> tuple[int, int]:
        """How many of `send`'s messages to a rank, and of its messages to this one, have completed.

        A recovery drops those that were not received. Send again from the first count.
        """
        return self._native.completed_messages(peer)

    @local
    def pp_send(self, tensor: torch.Tensor, dst: int, *, num_sms: int | None = None) -> None:
        """Sends a tensor's bytes to a pipeline peer. It waits only while all slots are full."""
        self._native.pp_send(self._device.borrow(tensor), dst, self._device.options(num_sms))

    @local
    def pp_recv(
        self,
        tensor: torch.Tensor,
        src: int,
        *,
        no_deadline: bool = False,
        num_sms: int | None = None,
    ) -> None:
        """Receives a peer's next message, which must have just as many bytes.

        With `no_deadline` it may wait past the timeout, as an idle stage does.
        """
        options = self._device.options(num_sms, None, no_deadline)
        self._native.pp_recv(self._device.borrow(tensor), None, src, options)

    @local
    def pp_recv_up_to(
        self,
        tensor: torch.Tensor,
        src: int,
        *,
        no_deadline: bool = False,
        num_sms: int | None = None,
    ) -> torch.Tensor:
        """A `pp_recv` that also takes a shorter message, and leaves the rest of the tensor alone.

        It returns the message's bytes as an int64 scalar on the device, so nothing waits for it.
        """
        length, raw_length = self._device.empty(torch.int64, (1,))
        options = self._device.options(num_sms, None, no_deadline)
        self._native.pp_recv(self._device.borrow(tensor), raw_length, src, options)
        return length[0]

    @local
    def send_recv(
        self,
        send: torch.Tensor,
        dst: int,
        recv: torch.Tensor,
        src: int,
        *,
        num_sms: int | None = None,
    ) -> None:
        """A `pp_send` and a `pp_recv`, in whichever order they become possible."""
        borrow = self._device.borrow
        sent, received = borrow(send, ANY, "send"), borrow(recv, ANY, "recv")
        self._native.send_recv(sent, dst, received, src, self._device.options(num_sms))

    @local
    def pp_clear_error(self, src: int) -> None:
        """Lets receives from a peer go on after one of the wrong size, whose message is kept."""
        self._native.pp_clear_error(src, self._device.options())
