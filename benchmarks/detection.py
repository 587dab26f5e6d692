"""Detection against the usual tools: mAP against pycocotools, and SSD's loss and decoding against torchvision.

Run ``python -m benchmarks.detection``. faster-coco-eval and hotcoco are timed too where they are installed.
"""

import argparse
import contextlib
import functools
import importlib
import importlib.util
import io
import statistics
import time

import numpy as np
import torch
from torchvision.models.detection import ssd300_vgg16
from torchvision.ops import box_iou

import torchpipe as tp
from torchpipe import detection

# Each evaluator's package, and where in it the two classes are.
EVALUATORS = {
    "pycocotools": ("pycocotools.coco", "pycocotools.cocoeval", "COCOeval"),
    "faster_coco_eval": ("faster_coco_eval", "faster_coco_eval", "COCOeval_faster"),
    "hotcoco": ("hotcoco", "hotcoco", "COCOeval"),
}


def scenes(images, side=640, seed=0):
    """Made-up scenes with COCO's counts: 80 uneven classes, about 7 objects and 100 detections per image."""
    random = np.random.default_rng(seed)
    frequency = 1 / np.arange(1, 81)

    def objects(count):
        sizes = side * random.uniform(0.15, 0.7, (count, 2)) ** 2
        corners = random.random((count, 2)) * (side - sizes)
        return np.hstack([corners, corners + sizes]), 1 + random.choice(80, count, p=frequency / frequency.sum())

    predictions, targets = [], []
    for _ in range(images):
        boxes, labels = objects(min(random.negative_binomial(2, 0.215), 60))
        crowd = torch.tensor(random.random(len(boxes)) < 0.012).long()
        targets.append({"boxes": torch.tensor(boxes).float(), "labels": torch.tensor(labels), "iscrowd": crowd})
        near = random.integers(len(boxes), size=min(4 * len(boxes), 80)) if len(boxes) else np.zeros(0, int)
        error = random.uniform(0.02, 0.45, (len(near), 1))
        moved = (
            boxes[near] + error * random.uniform(-1, 1, (len(near), 4)) * np.tile(boxes[:, 2:] - boxes[:, :2], 2)[near]
        )
        stray, stray_labels = objects(100 - len(near))
        scores = np.append(
            (1 - 2 * error[:, 0]) * random.uniform(0.5, 1, len(near)), random.random(len(stray)) ** 4 / 2
        )
        predictions.append(
            {
                "boxes": torch.tensor(np.vstack([moved, stray])).float(),
                "labels": torch.tensor(np.append(labels[near], stray_labels)),
                "scores": torch.tensor(scores).float(),
            }
        )
    return predictions, targets


def as_coco(entries, labels, package="pycocotools"):
    """One mapping per image, as an evaluator's indexed data set."""
    annotations = []
    for image, entry in enumerate(entries):
        count = len(entry["boxes"])
        crowds = entry["iscrowd"].tolist() if "iscrowd" in entry else [0] * count
        scores = entry["scores"].tolist() if "scores" in entry else [1.0] * count
        for (x, y, right, bottom), label, crowd, score in zip(
            entry["boxes"].tolist(), entry["labels"].tolist(), crowds, scores
        ):
            box = {"bbox": [x, y, right - x, bottom - y], "area": (right - x) * (bottom - y), "score": score}
            annotations.append(
                {"id": len(annotations) + 1, "image_id": image, "category_id": label, "iscrowd": crowd, **box}
            )
    dataset = {
        "images": [{"id": image, "width": 640, "height": 640} for image in range(len(entries))],
        "categories": [{"id": label, "name": str(label)} for label in labels],
        "annotations": annotations,
    }
    index = importlib.import_module(EVALUATORS[package][0]).COCO
    if package != "pycocotools":
        return index(dataset)
    with contextlib.redirect_stdout(io.StringIO()):
        result = index()
        result.dataset = dataset
        result.createIndex()
    return result


def coco_precision(found, truth, package="pycocotools", **params):
    """Precision by threshold, recall and class. Only the one area range and limit that mAP needs are worked out."""
    _, module, name = EVALUATORS[package]
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = getattr(importlib.import_module(module), name)(truth, found, "bbox")
        for key, value in {"areaRng": [[0, 1e10]], "areaRngLbl": ["all"], "maxDets": [100], **params}.items():
            setattr(evaluation.params, key, value)
        evaluation.evaluate()
        evaluation.accumulate()
    return np.asarray(evaluation.eval["precision"])[..., 0, 0]


def race(title, contenders, repeats):
    """Time the contenders in turns, and print each one's median time, speed-up over the first, and result."""
    times, results = {name: [] for name in contenders}, {}
    for _ in range(repeats):
        for name, run in contenders.items():
            start = time.perf_counter()
            results[name] = run()
            times[name].append(time.perf_counter() - start)
    print(f"\n{title}")
    baseline = next(iter(contenders))
    for name, taken in times.items():
        ratio = statistics.median(theirs / ours for theirs, ours in zip(times[baseline], taken))
        print(f"  {name:44}{statistics.median(taken):8.3f} s {ratio:7.1f}x   gives {results[name]:.8f}")
        if abs(results[name] - results[baseline]) > 1e-5 * abs(results[baseline]):
            raise SystemExit(f"{name} disagrees with {baseline}.")


def mean_average_precision(images, repeats):
    predictions, targets = scenes(images)

    def ours(batch):
        chain = detection.MeanAveragePrecision() ** tp.Log("boxes")
        for start in range(0, images, batch):
            chain((predictions[start : start + batch], targets[start : start + batch]))
        return chain.finish()["boxes/map"]

    def convert(package):
        return as_coco(predictions, range(1, 81), package), as_coco(targets, range(1, 81), package)

    def theirs(package, converted=None):
        precision = coco_precision(*(converted or convert(package)), package)
        return precision[precision > -1].mean()

    contenders = {}
    for package in filter(importlib.util.find_spec, EVALUATORS):
        contenders[f"{package}, already converted"] = functools.partial(theirs, package, convert(package))
        contenders[f"{package}, from tensors"] = functools.partial(theirs, package)
    for batch in (32, 1):
        contenders[f"torchpipe, from tensors, batches of {batch}"] = functools.partial(ours, batch)
    race(f"mAP of {images:,} images", contenders, repeats)


def ssd300(batch, repeats):
    with torch.device("meta"):  # the weights are never used
        model = ssd300_vgg16(weights=None, weights_backbone=None, num_classes=81)
    defaults = detection.DefaultBoxes.ssd300()
    anchors = [defaults.boxes] * batch
    targets = [{key: target[key] for key in ("boxes", "labels")} for target in scenes(batch, side=300)[1]]
    torch.manual_seed(0)
    logits = 2 * torch.randn(batch, len(defaults), 81)
    # The background wins nearly everywhere, as in a trained model: a few thousand scores per image pass 0.01.
    logits[..., 0] += 10
    outputs = {"bbox_regression": torch.randn(batch, len(defaults), 4), "cls_logits": logits}

    def their_loss(leaves):
        nothing = torch.full((len(defaults),), -1)
        matches = [
            model.proposal_matcher(box_iou(target["boxes"], defaults.boxes)) if len(target["boxes"]) else nothing
            for target in targets
        ]
        return sum(model.compute_loss(targets, leaves, anchors, matches).values())

    def learn(criterion):
        loss = criterion({key: value.detach().requires_grad_() for key, value in outputs.items()})
        loss.backward()
        return loss.item()

    def mean_score(detections):
        return torch.cat([found["scores"] for found in detections]).mean().item()

    criterion, decode = detection.SSDLoss(defaults), detection.SSDDecode(defaults)
    losses = {
        "torchvision": lambda: learn(their_loss),
        "torchpipe": lambda: learn(lambda leaves: sum(criterion(leaves, targets).values())),
    }
    race(f"SSD300's matching, loss and its gradient, {batch} images", losses, repeats)
    decoders = {
        "torchvision": lambda: mean_score(model.postprocess_detections(outputs, anchors, [(300, 300)] * batch)),
        "torchpipe": lambda: mean_score(decode(outputs)),
    }
    race(f"SSD300's decoding and NMS, {batch} images", decoders, repeats)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    ssd300(16, 5 * arguments.repeats)
    mean_average_precision(arguments.images, arguments.repeats)


if __name__ == "__main__":
    main()
