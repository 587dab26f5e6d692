"""Models in float64 with their losses: each gives ``(module, Step, batch)``, for a batch of seven uneven samples."""

import functools

import torch
from torch import nn
from torch.nn import functional as F

import torchpipe as tp

N, T, C = 7, 6, 5
LENGTHS = torch.tensor([6, 2, 5, 3, 6, 2, 4])
MASK = torch.arange(T) < LENGTHS[:, None]


def tagger():
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, C)).double()


def tagged():
    return torch.randn(N, T, 3).double(), torch.randint(C, (N, T)).where(MASK, -100)


def entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def each_entropy(logits, labels):
    return entropy(logits, labels, reduction="none").view_as(labels)


def penalty(net):
    return 0.01 * sum(each.square().sum() for each in net.parameters())


def told(net, x, y):
    tp.context().set_num_items((y >= 0).sum())
    return (each_entropy(net(x), y) * ((y >= 0) / (y >= 0).sum().double())).sum()


OWN = {
    "ignored labels": lambda net, x, y: entropy(net(x), y),
    "a pad index": lambda net, x, y: entropy(net(x), y.clamp(min=0), ignore_index=0),
    "class weights": lambda net, x, y: entropy(net(x), y, weight=torch.arange(C).double()),
    "label smoothing": lambda net, x, y: entropy(net(x), y, label_smoothing=0.1),
    "masked sum over its count": lambda net, x, y: each_entropy(net(x), y).sum() / (y >= 0).sum(),
    "sum over a Python count": lambda net, x, y: each_entropy(net(x), y).sum() / 2 / int((y >= 0).sum()),
    "sum of shares": lambda net, x, y: (each_entropy(net(x), y) / (y >= 0).sum()).sum(),
    "masked mean": lambda net, x, y: net(x)[y >= 0].square().mean(),
    "mean of means": lambda net, x, y: (each_entropy(net(x), y).sum(1) / (y >= 0).sum(1)).mean(),
    "sum of means": lambda net, x, y: net(x).square().mean(0).sum(),
    "batchmean": lambda net, x, y: F.kl_div(net(x).log_softmax(-1)[..., :3], x.softmax(-1), reduction="batchmean"),
    "a sum": lambda net, x, y: 0.5 * net(x).square().sum(),
    "penalty first": lambda net, x, y: penalty(net) + entropy(net(x), y),
    "half a penalty": lambda net, x, y: net(x).square().mean() + 0.1 * net[0].weight.square().sum() / 2,
    "a mean of weights first": lambda net, x, y: 0.1 * net[0].weight.abs().mean() + net(x).abs().mean(),
    "mean of column means": lambda net, x, y: net(x).square().mean(0).mean(),
    "sum times a reciprocal": lambda net, x, y: each_entropy(net(x), y).sum() * (1 / (y >= 0).sum().double()),
    "two heads": lambda net, x, y: (entropy(net(x), y) + entropy(2 * net(x), y)) / 2,
    "a loop over samples": lambda net, x, y: sum(net(row[own >= 0]).square().mean() for row, own in zip(x, y)) / len(x),
    "set_num_items": told,
    "a summing criterion over the samples": lambda net, x, y: entropy(net(x), y, reduction="sum") / len(x),
    "some column means": lambda net, x, y: net(x).square().mean((0, 1))[1:].sum(),
    "weighted column means": lambda net, x, y: (net(x).square().mean((0, 1)) * torch.arange(C)).mean(),
    "a distance from weights": lambda net, x, y: net(x).abs().mean() + F.mse_loss(net[0].bias, torch.ones(8).double()),
    "three heads": lambda net, x, y: sum(entropy(scale * net(x), y) for scale in (1, 2, 3)) / 3,
    "stacked heads": lambda net, x, y: torch.stack([entropy(net(x), y), entropy(2 * net(x), y)]).mean(),
    "learned weights": lambda net, x, y: (
        torch.stack([entropy(net(x), y), entropy(2 * net(x), y)]) * net[0].bias[:2].exp()
    ).sum(),
    "weighted l1": lambda net, x, y: F.l1_loss(net(x)[..., :3], x, weight=(x > 0).double()),
}
# Only slices are exact for these, since they can run twice.
SEVERAL_TERMS = {
    "two means": lambda net, x, y: entropy(net(x), y) + 0.3 * net(x).square().mean(),
    "a mean and a sum": lambda net, x, y: entropy(net(x), y) + 0.01 * net(x).square().sum(),
    "a sum and a penalty": lambda net, x, y: net(x).square().sum() + penalty(net),
}


def own(loss):
    return tagger(), tp.Step(forward=lambda net, batch: (loss(net, *batch),)), tagged()


def hugging_face(name, labels, **more):
    import transformers

    sizes = dict.fromkeys(["hidden_size", "intermediate_size", "d_model", "d_ff", "d_kv", "embedding_size"], 8)
    layers = dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_key_value_heads", "num_layers"], 1)
    tokens = {"vocab_size": 12, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 0}
    kind = getattr(transformers, name)
    config = kind.config_class(**sizes | layers | tokens | {"num_labels": C, "use_cache": False} | more)
    net = kind(config).double().train()
    for layer in net.modules():
        for rate in ("p", "dropout", "attention_dropout"):
            if isinstance(getattr(layer, rate, None), float):
                setattr(layer, rate, 0.0)
    ids = torch.randint(3, 12, (N, T))
    batch = {"input_ids": ids, "attention_mask": MASK.long(), **labels(ids)}
    if "CTC" in name:
        batch = {"input_values": torch.randn(N, 40).double(), "labels": batch["labels"]}
    return net, tp.Step(), batch


def _tokens(ids):
    return {"labels": ids.where(MASK, -100)}


def _tags(ids):
    return {"labels": (ids % C).where(MASK, -100)}


def _spans(ids):
    return {"start_positions": ids[:, 0] % T, "end_positions": ids[:, 1] % T}


def _classes(ids):
    return {"labels": ids[:, 0] % C}


AUDIO = {"conv_dim": [8], "conv_stride": [2], "conv_kernel": [2], "num_conv_pos_embedding_groups": 1}
AUDIO |= {"mask_time_prob": 0, "layerdrop": 0, "feat_extract_norm": "layer"}
HEADS = {
    "BertForMaskedLM": (_tokens, {}),
    "BertForTokenClassification": (_tags, {}),
    "BertForSequenceClassification": (_classes, {}),
    "BertForQuestionAnswering": (_spans, {"num_labels": 2}),
    "RobertaForSequenceClassification": (lambda ids: {"labels": (ids[:, :C] % 2).double()}, {}),
    "ElectraForMaskedLM": (_tokens, {}),
    "AlbertForTokenClassification": (_tags, {}),
    "BartForCausalLM": (_tokens, {"decoder_layers": 1, "decoder_attention_heads": 1, "decoder_ffn_dim": 8}),
    "DistilBertForMaskedLM": (_tokens, {"hidden_dim": 8}),
    "MPNetForTokenClassification": (_tags, {}),
}
# These compute their losses in float32, whatever their weights are.
IN_FLOAT32 = {
    "LlamaForCausalLM": (_tokens, {}),
    "GPT2LMHeadModel": (_tokens, {}),
    "ElectraForPreTraining": (lambda ids: {"labels": ids % 2}, {}),
    "T5ForConditionalGeneration": (_tokens, {"num_heads": 1}),
    "Wav2Vec2ForCTC": (_tokens, AUDIO),
}
TWO_HEADS = {"BertForPreTraining": (lambda ids: _tokens(ids) | {"next_sentence_label": ids[:, 0] % 2}, {})}


def ours(make):
    criterion, labels = make()
    net = nn.Sequential(nn.Conv1d(3, C, 1)).double()
    return net, tp.Step(criterion.double()), (torch.randn(N, 3, T).double(), labels)


def detector(kind, **options):
    d = tp.detection
    if kind == "SSD":
        boxes = d.DefaultBoxes(32, [4], [0.3, 0.6], [[2]])
        head, criterion = d.SSDHead(boxes, [8], 4), d.SSDLoss(boxes, **options)
    else:
        boxes = d.YoloAnchors([[(8, 8), (16, 16)]], [8])
        head, criterion = d.YoloHead(boxes, [8], 4), d.YoloLoss(boxes)
    corners = torch.tensor([[2.0, 2, 14, 16], [10, 12, 30, 28]])
    targets = [{"boxes": corners[:n], "labels": torch.arange(1, n + 1)} for n in (2, 1, 0, 0, 1, 2, 0)]
    net = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.Tanh(), head).double()
    return net, tp.recipes.Supervised(criterion), (torch.rand(N, 3, 32, 32).double(), targets)


def _labels():
    return torch.randint(C, (N, T)).where(MASK, -100)


OURS = {
    "BinaryFocal": lambda: (tp.losses.BinaryFocal(), torch.rand(N, C, T).double()),
    "MulticlassFocal": lambda: (tp.losses.MulticlassFocal(weight=[1, 2, 3, 4, 5]), _labels()),
    "Auxiliary": lambda: (tp.losses.Auxiliary(nn.CrossEntropyLoss()), _labels()),
    "Weighted": lambda: (tp.losses.Weighted({"a": nn.L1Loss(), "b": nn.MSELoss()}), torch.rand(N, C, T).double()),
    "Distillation": lambda: (tp.losses.Distillation(nn.Conv1d(3, C, 1), nn.CrossEntropyLoss(), dim=1), _labels()),
}


def _of_heads(table):
    return {name: functools.partial(hugging_face, name, labels, **more) for name, (labels, more) in table.items()}


ONE_COUNT = {
    **{name: functools.partial(own, loss) for name, loss in OWN.items()},
    **_of_heads(HEADS | IN_FLOAT32),
    **{name: functools.partial(ours, make) for name, make in OURS.items()},
    "SSD": functools.partial(detector, "SSD"),
    "SSD per image": functools.partial(detector, "SSD", per_image=True),
    "YOLO": functools.partial(detector, "YOLO"),
}
ALL = ONE_COUNT | {name: functools.partial(own, loss) for name, loss in SEVERAL_TERMS.items()} | _of_heads(TWO_HEADS)
