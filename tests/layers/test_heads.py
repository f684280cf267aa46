"""Decoding and NMS."""

import numpy as np
import pytest
import torch
from support import recorded, recording, tolerates_warnings

import darknet_py as dn
from darknet_py.base.boxes import non_max_suppression
from darknet_py.engines.decoding import decoder_for
from darknet_py.media.resize import without_letterbox

HEADS = recorded("heads")


def in_order(rows):
    return rows[np.lexsort([rows[:, 2], rows[:, 1], rows[:, 0]])]


@tolerates_warnings
@pytest.mark.parametrize("name", HEADS)
def test_heads_match_c(name, device):
    cfg, _, c = recording("heads", name)
    net = dn.load(cfg, device=device)
    head = net.layers[1]
    logits = torch.from_numpy(c["logits"][:1]).to(device).reshape(1, *net.graph.nodes[0].shape)
    np.testing.assert_allclose(head(logits).flatten().cpu(), c["output"].ravel(), rtol=1e-3, atol=1e-4)

    if "boxes" not in c:
        decoder, x = decoder_for(net.graph.nodes[1], net.size), logits.cpu().numpy()
        if net.graph.box_heads:  # C's boxes were not recorded, so the module that was just held to C stands in
            for ours, theirs in zip(decoder(x[0], -1), net.decode([logits]), strict=False):
                np.testing.assert_allclose(ours, theirs[0].cpu(), rtol=1e-5, atol=1e-7)
        else:
            np.testing.assert_allclose(decoder(x), net.decode([logits]).cpu(), rtol=1e-5, atol=1e-7)
        return
    boxes, scores, objectness = (part[0].cpu().numpy() for part in head.decode_as_c(logits, net.size))
    all_boxes = boxes, scores * (objectness > 0.25)
    if "tree" not in name:
        np.testing.assert_array_equal(net.decode([logits])[1][0].cpu(), scores)
    likely_boxes = [part.cpu().numpy() for part in head.decode_candidates(logits, net.size, 0.25)[1:3]]
    in_numpy = decoder_for(net.graph.nodes[1], net.size)(logits[0].cpu().numpy(), 0.25)[:2]
    for key, nms in [("boxes", 0), ("boxes_nms", 0.45), ("boxes_nms_letterbox", 0.45)]:
        for boxes, scores in (all_boxes, likely_boxes, in_numpy):
            if key.endswith("letterbox"):
                boxes = without_letterbox(boxes, (640, 360), net.size)
            kept, labels = non_max_suppression(boxes, scores, 0.25, nms, head.spec.nms_rule.exponent)
            rows = np.column_stack([labels, scores[kept, labels], boxes[kept]])
            np.testing.assert_allclose(in_order(rows), in_order(c[key]), rtol=1e-3, atol=1e-4)


@tolerates_warnings
@pytest.mark.parametrize("name", [*HEADS, *recorded("mixed-keys")])
def test_deltas_match_c(name, device):
    cfg, _, c = recording("heads" if name in HEADS else "mixed-keys", name)
    net = dn.load(cfg, device=device)
    net.seen = int(c["seen"])
    logits = torch.tensor(c["logits"], device=device, requires_grad=True)
    loss = net.loss([logits], torch.from_numpy(c["truth"]), reduction="sum")
    loss.backward()
    np.testing.assert_allclose(-logits.grad.cpu(), c["delta"], rtol=1e-3, atol=1e-4)
    assert loss.item() == pytest.approx(c["cost"], rel=1e-3)


def test_a_loss_with_no_truth_pushes_objectness_down(model):
    logits = torch.zeros(2, 14, 4, 4, requires_grad=True)
    loss = dn.load(*model, device="cpu").loss([logits], torch.zeros(0, 6))
    loss.backward()
    assert loss.item() == 32 * 0.5**2
    assert logits.grad[0, :, 0, 0].tolist() == [0, 0, 0, 0, 0.25, 0, 0] * 2


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([1, 0, 0.5, 0.5, 0.1, 0.1], "image 1"),
        ([0, 2, 0.5, 0.5, 0.1, 0.1], "class 2"),
        ([0, 0, 9, 9, 4, 4], "shares"),
        ([0] * 5, "n, 6"),
    ],
)
def test_bad_truth_is_refused(row, message, model):
    with pytest.raises(dn.DarknetError, match=message):
        dn.load(*model, device="cpu").loss([torch.zeros(1, 14, 4, 4)], torch.tensor([row]))
