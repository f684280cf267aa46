"""`verify` against recordings, against Debian's build of pjreddie's Darknet, and against builds named by DARKNET."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from support import DEMO, NO_SKIPPING, ROOT, shared, tolerates_warnings, trained, write

import darknet_py as dn
from darknet_py.verification.comparison import Results, match

pytestmark = tolerates_warnings

STORED = ROOT / "tests" / "stored"
SPP = STORED / "spp.cfg", STORED / "spp.weights"
DEBIAN = Path("/usr/lib/darknet/libdarknet.so")

needs_debians = pytest.mark.skipif(not (DEBIAN.exists() or NO_SKIPPING), reason="needs Debian's darknet package")


def test_a_version_1_recording_of_the_plain_build_is_equal(cli):
    lines = cli("verify", *SPP, "--against", STORED / "spp-plain-v1.npz", "--json", "report.json").stdout.splitlines()
    assert lines[-1] == "verdict: equal"
    report = json.loads(Path("report.json").read_text())
    assert (report["fork"], set(report["hashes"]), len(report["pictures"][0]["layers"])) == (
        "AlexeyAB",
        {"cfg", "weights"},
        7,
    )


def test_the_avx_bug_is_named_from_the_numbers(cli):
    text = cli("verify", *SPP, "--against", STORED / "spp-avx-v1.npz").stdout
    assert text.endswith("verdict: explained (the AVX build's wrong stride-1 maxpool)\n")
    assert "first to part for a known cause: layer 1 ([maxpool]" in text


def test_silu_is_named_as_the_cause():
    result = dn.verify(STORED / "silu.cfg", SPP[1], against=STORED / "silu-plain-v1.npz")
    assert result.verdict == "explained" and "relu for silu" in result.causes[0]


@pytest.mark.parametrize("build", ["plain", "avx"])
@pytest.mark.parametrize("layer", [0, 3])
def test_one_changed_weight_is_found(build, layer, cli):
    net = dn.load(*SPP, device="cpu")
    with torch.no_grad():
        net.layers[layer].weight[1, 1, 0, 0] += 0.2
    net.save_weights("changed.weights")
    result = cli("verify", SPP[0], "changed.weights", "--against", STORED / f"spp-{build}-v1.npz", status=1)
    assert f"first to part: layer {layer} ([convolutional], {SPP[0]}:" in result.stdout
    assert result.stdout.count("DIFFERS") == 1
    assert result.stdout.endswith("verdict: differs\n")
    assert "another weights file" in result.stderr


@pytest.mark.parametrize(
    ("theirs", "unmatched"),
    [
        ([[0, 0.9, 0.5, 0.5, 0.2, 0.2], [0, 0.2505, 0.1, 0.1, 0.1, 0.1]], 0),
        ([[0, 0.9, 0.5, 0.5, 0.2, 0.2], [0, 0.26, 0.1, 0.1, 0.1, 0.1]], 1),
        ([[0, 0.9, 0.52, 0.5, 0.2, 0.2]], 0),
        ([[0, 0.89, 0.5, 0.5, 0.2, 0.2]], 2),
        ([[0, 0.9, 0.5, 0.5, 0.21, 0.2]], 2),
        ([[1, 0.9, 0.5, 0.5, 0.2, 0.2]], 2),
    ],
)
def test_only_a_box_on_a_threshold_is_no_difference(theirs, unmatched):
    ours = np.array([[0, 0.9, 0.5, 0.5, 0.2, 0.2], [0, 0.8995, 0.52, 0.5, 0.2, 0.2]])
    assert match(Results(ours[:1], ours[1:]), np.array(theirs), 0.25, 1e-3).unmatched == unmatched


def in_a_row(scores, lefts):
    """Squares with sides of 0.2. Two that are d apart have an IoU of (0.2 - d) / (0.2 + d)."""
    return np.array([[0, score, left + 0.1, 0.5, 0.2, 0.2] for score, left in zip(scores, lefts, strict=True)])


@pytest.mark.parametrize(
    ("second_score", "step", "ours", "theirs", "unmatched"),
    [
        (0.8999, 0.05, [0, 2], [1, 3], 0),  # the second wins a tie, so it suppresses the third and frees the fourth
        (0.8, 0.0758, [0, 2], [0, 2, 3], 0),  # an IoU of 0.4503
        (0.8, 0.0758, [0, 2], [0, 1, 3], 0),
        (0.8, 0.05, [0, 2], [1, 3], 1),  # no tie
        (0.8999, 0.05, [0, 2], [1], 1),  # the fourth is lost
        (0.8999, 0.05, [0, 2], [0, 2, 3], 1),  # it is kept beside the third
        (0.8999, 0.05, [0, 2, 3], [0, 2], 1),  # the same two faults in our own NMS
        (0.8999, 0.05, [0], [0, 2], 1),
    ],
)
def test_a_close_call_in_nms_excuses_what_follows_from_it_and_no_more(second_score, step, ours, theirs, unmatched):
    rows = in_a_row([0.9, second_score, 0.7, 0.6], step * np.arange(4))
    results = Results(rows[ours], np.delete(rows, ours, axis=0))
    assert match(results, rows[theirs], 0.25, 1e-3).unmatched == unmatched


@pytest.mark.parametrize(("exponent", "unmatched"), [(None, 2), (0.6, 0)])
def test_nms_is_judged_by_the_cfgs_own_rule(exponent, unmatched):
    """The IoU is 0.5385, and greedynms takes (0.06² / (0.26² + 0.2²)) ** 0.6 = 0.130 from it."""
    rows = in_a_row([0.9, 0.8], [0, 0.06])
    assert match(Results(rows, rows[:0], exponent), rows, 0.25, 1e-3).unmatched == unmatched


@needs_debians
@pytest.mark.parametrize("darknet", [DEBIAN.parent, "/usr/bin/darknet"])
def test_pjreddies_differences_are_named(darknet):
    result = dn.verify(
        *DEMO[:2],
        np.pad(dn.Detector(*DEMO[:2])(DEMO[2]).image, ((0, 0), (0, 90), (0, 0))),
        darknet=darknet,
        save="c.npz",
    )
    assert (result.fork, result.verdict) == ("pjreddie", "explained")
    assert "pjreddie's letterbox" in result.causes
    assert dn.verify(*DEMO[:2], against="c.npz").causes == result.causes


@needs_debians
def test_nothing_to_compare_is_inconclusive(cli):
    result = dn.verify(*DEMO[:2], np.zeros((96, 128, 3), np.uint8), darknet="/usr/bin/darknet")
    assert (result.verdict, result.ok) == ("inconclusive", False)


@needs_debians
def test_a_classifier_against_pjreddies():
    result = dn.verify(*trained("tiny-darknet"), shared("images/eagle.jpg"), darknet=DEBIAN, letterbox=True)
    assert result.ok
    assert set(result.causes) <= {"pjreddie's batch norm epsilon"}


@pytest.mark.skipif("DARKNET" not in os.environ, reason="set DARKNET to builds of C Darknet, separated like PATH")
def test_other_builds():
    for darknet in os.environ["DARKNET"].split(os.pathsep):
        assert dn.verify(*DEMO, darknet=darknet).ok


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "darknet",
            "#!/bin/sh\necho out of memory\nkill -SEGV $$",
            "crashed with SIGSEGV. Its last lines:\n  out of memory",
        ),
        ("darknet", "#!/bin/sh\nexec sleep 60", "did not finish in 1 s"),
        ("darknet", "#!/bin/sh\necho hello", "may not be Darknet"),
        ("notes.txt", "hello", "not a Darknet executable or library"),
        ("libdarknet.so", "hello", "not a Darknet library"),
    ],
)
def test_a_bad_darknet_gives_a_clear_message(name, content, message, model, cli):
    write(Path(name), content).chmod(0o755)
    timeout = 1 if "sleep" in content else 60
    assert (
        message in cli("verify", *model, "--darknet", name, "--timeout", timeout, "--engine", "torch", status=1).stderr
    )


@pytest.mark.skipif(os.name != "posix", reason="a .pyd file is not taken for a library")
def test_a_library_of_another_kind_is_named(model):
    with pytest.raises(dn.DarknetError, match=r"(?s)not a Darknet library.*get_network_boxes"):
        dn.verify(*model, darknet=np.random.mtrand.__file__, engine="torch")


@needs_debians
def test_a_region_model_against_pjreddies():
    result = dn.verify(*trained("yolo-lite"), shared("images/dog.jpg"), darknet=DEBIAN, engine="torch")
    assert result.verdict == "explained"


def test_a_recording_keeps_its_size(cli):
    arguments = "verify", *SPP, "--against", STORED / "spp-plain-v1.npz"
    assert "was recorded with size" in cli(*arguments, "--size", "96x96", status=1).stderr
    assert json.loads(cli(*arguments, "--json", "-").stdout)["verdict"] == "equal"


@needs_debians
def test_pjreddies_relu_in_place_of_mish_is_named():
    assert "pjreddie's relu in place of newer activations" in dn.verify(*SPP, darknet=DEBIAN).causes
