"""A recording does on each play what its function would have done on the card."""

import pytest
import torch

from everytoken_kernels.recording import Recording, Studio, Unrecordable, between_launches

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a card"),
]


@torch.inference_mode()
def test_it_holds_other_graphs_calls_on_the_host_and_the_hosts_values_as_they_were():
    state, inner, seen = torch.ones(2, device="cuda"), torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(inner):
        state.mul_(2)
    host, recording = torch.tensor([1.0, 3.0]), Recording(Studio())
    with recording.capturing():
        pinned = torch.empty(2, pin_memory=True).copy_(host)
        state.add_(pinned.to("cuda", non_blocking=True).add_(1))
        inner.replay()
        copied = state.clone()
        between_launches(lambda: seen.append(copied.tolist()))
        state.copy_(host, non_blocking=True)
    host.zero_()
    pinned.zero_()
    assert state.tolist() == [1, 1] and not seen
    recording.play()
    recording.play()
    assert seen == [[6, 10], [6, 14]]


@pytest.mark.parametrize(
    "read", [torch.Tensor.item, torch.Tensor.cpu, bool, lambda x: torch.empty(1).copy_(x)]
)
@torch.inference_mode()
def test_reading_the_card_is_refused_and_leaves_it_usable(read):
    state = torch.ones(1, device="cuda")
    with pytest.raises(Unrecordable), Recording(Studio()).capturing():
        read(state.add_(1))
    assert state.add_(2).item() == 3
