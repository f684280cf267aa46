"""Learning from a teacher, and the penalty that prepares a model for pruning."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from draw_shapes import write_data_set
from support import DEMO, fixed_boxes, tolerates_warnings, torchrun, write

import darknet_py as dn
from darknet_py.network.resolve import resolve_model
from darknet_py.training.loader import MiniBatch
from darknet_py.training.optimizer import Optimizer
from darknet_py.training.task import Teacher

FROM_THE_DEMO = {"teacher": DEMO[0], "teacher_weights": DEMO[1], "seed": 0, "workers": 0, "device": "cpu"}


def taught(teacher, student, pixels, labels):
    teacher = Teacher(resolve_model(*teacher, None), dn.load(student, device="cpu").graph, "cpu")
    return teacher.add_pseudo_labels(
        MiniBatch(0, torch.from_numpy(pixels), torch.tensor(labels).reshape(-1, 6), [])
    ).truth


def test_its_sure_boxes_follow_the_labels_unless_one_covers_them(recipe):
    teacher = fixed_boxes((1.5, 0.9, 0.01, 0.01), (0.4, 0.01, 0.8, 0.01), (0.1, 0.01, 0.01, 0.1))
    label, clipped, middle = [1, 2, 0.5, 0.5, 0.42, 0.4], [0, 0.5, 0.5, 1, 1], [1, 0.5, 0.5, 0.4, 0.4]
    truth = taught(teacher, recipe(), np.zeros((2, 32, 48, 3), np.uint8), [label])
    np.testing.assert_allclose(truth, [[0, *clipped], [0, *middle], label, [1, *clipped]], atol=1e-5)


def test_it_sees_what_detect_would(recipe):
    picture = cv2.imread(DEMO[2])
    found, truth = dn.Detector(*DEMO[:2])(picture), taught(DEMO[:2], recipe(), picture[None, ..., ::-1].copy(), [])
    assert truth[:, 1].tolist() == found.class_id.tolist()
    np.testing.assert_allclose(
        truth[:, 2:4] * torch.tensor(picture.shape[1::-1]), (found.xyxy[:, :2] + found.xyxy[:, 2:]) / 2, atol=1
    )


def test_with_no_labels_none_is_opened_and_resuming_is_exact(data, recipe):
    for label in data.parent.rglob("[0-9]*.txt"):
        label.write_text("not a label")
    whole = dn.train(data, recipe(), backup="whole", no_labels=True, sparsity=0.1, show_images="shown", **FROM_THE_DEMO)

    def stop(update):
        if update.iteration == 2:
            raise dn.StopTraining

    dn.train(data, recipe(), backup="parts", no_labels=True, sparsity=0.1, on_update=stop, **FROM_THE_DEMO)
    resumed = dn.train(data, recipe(), backup="parts", resume=True, workers=0, device="cpu")
    assert resumed.weights.read_bytes() == whole.weights.read_bytes()
    assert len(list(Path("shown").iterdir())) == 4


def test_another_teacher_is_a_change_of_course(data, recipe):
    dn.train(data, recipe(), backup="run", **FROM_THE_DEMO)
    cfg, weights = fixed_boxes((0.5, 0.9, 0.1, 0.1))
    with pytest.warns(dn.DarknetWarning) as warned:
        dn.train(data, recipe(), backup="run", resume=True, max_batches=5, teacher=cfg, teacher_weights=weights)
    assert "the teacher's class 0 is cat" in str(warned[0].message)
    assert "has changed: the teacher" in str(warned[1].message)


def test_with_no_labels_the_order_of_the_classes_is_still_compared(data, recipe):
    cfg, weights = fixed_boxes((0.5, 0.9, 0.1, 0.1))
    with pytest.warns(dn.DarknetWarning, match="class 0 is cat, and the student's is circle"):
        dn.train(data, recipe(), no_labels=True, teacher=cfg, teacher_weights=weights)


@pytest.mark.long
@tolerates_warnings
def test_a_student_with_another_grid_and_anchors_learns_with_no_labels(tmp_path):
    data = write_data_set(tmp_path / "many", 200)
    text = DEMO[0].read_text().replace("18,18, 36,36", "14,14, 28,28").replace("random=1", "")
    before, _, after = text.rpartition("stride=2")
    cfg = write(Path("student.cfg"), f"{before}stride=1{after}")
    recipe = {"max_batches": 300, "batch": 8, "lr": 0.003, "set": {"adam": 1, "decay": 0}}
    run = dn.train(data, cfg, no_labels=True, **recipe, **FROM_THE_DEMO)
    assert dn.evaluate(data, run.network).map > 0.5


@pytest.mark.long
def test_two_processes_learn_what_one_does(data, recipe):
    cfg = write(Path("plain.cfg"), recipe().read_text().replace("batch_normalize=1", ""))
    teacher = "--teacher", DEMO[0], "--teacher-weights", DEMO[1], "--no-labels"
    done = torchrun("-m", "darknet_py", "train", data, cfg, *teacher, "--seed", 0, "--backup", "two", "--device", "cpu")
    assert done.returncode == 0, done.stderr
    alone = dn.train(data, cfg, backup="one", no_labels=True, **FROM_THE_DEMO).network
    torch.testing.assert_close(dn.load(cfg, "two/plain_final.weights", device="cpu").state_dict(), alone.state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"no_labels": True}, "go with teacher"),
        ({"teacher_weights": DEMO[1]}, "go with teacher"),
        ({"teacher": DEMO[0]}, "teacher_weights its weights: .* needs"),
        ({"teacher": "small.cfg", "teacher_weights": "small.weights"}, "the teacher has 2 classes"),
        ({"no_labels": True, "map": True, **FROM_THE_DEMO}, "cannot score"),
        ({"sparsity": -1}, "from 0 to 1"),
    ],
)
def test_mistakes_are_named(options, message, data, recipe, model):
    with pytest.raises(dn.DarknetError, match=message):
        dn.train(data, recipe(), **options)


def test_sparsity_moves_each_scale_toward_0_and_nothing_else(recipe):
    net = dn.load(recipe("decay=0"), device="cpu")
    with torch.no_grad():
        net.layers[0].scale[:] = torch.tensor([1, -1, 0.5, 0])
    weight = net.layers[0].weight.clone()
    Optimizer(net, sparsity=0.2).step(1, rate=0.1)
    assert net.layers[0].scale.tolist() == pytest.approx([0.98, -0.98, 0.48, 0])
    assert torch.equal(net.layers[0].weight, weight) and not net.layers[0].bias.any()
