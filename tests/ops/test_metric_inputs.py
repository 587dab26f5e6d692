"""What a metric gets of a Step's predictions and targets, against the metric on its own."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchmetrics.classification import BinaryAUROC, MulticlassAccuracy
from torchmetrics.text import Perplexity
from torchmetrics.wrappers import LambdaInputTransformer

import torchpipe as tp
from tests.helpers import plain_net, samples
from tests.hugging_face import language_model, padded, sentences


def test_perplexity_is_the_exponential_of_a_causal_models_loss_and_a_function_gets_the_labels_as_they_are():
    batch = padded(sentences())
    metrics = {"perplexity": Perplexity(ignore_index=-100), "same": lambda _, labels: labels.equal(batch["labels"])}
    result = tp.evaluate(language_model("GPT2"), [batch], metrics=metrics)
    assert result["perplexity"] == pytest.approx(math.exp(result["loss"]), rel=1e-5)
    assert result["same"]


def test_a_transformer_of_inputs_gets_the_logits():
    metric = LambdaInputTransformer(
        BinaryAUROC(), lambda logits: logits[:, 1] - logits[:, 0], lambda labels: labels == 1
    )
    net, (inputs, labels) = plain_net(), samples()
    result = tp.evaluate(net, (inputs, labels), criterion=F.cross_entropy, metrics={"auc": metric})
    assert result["auc"] == pytest.approx(metric(net(inputs).detach(), labels).item())


def test_probabilities_make_no_ties_in_16_bits():
    torch.manual_seed(0)
    net, inputs = nn.Linear(4, 100), 0.3 * torch.randn(500, 4)
    with torch.autocast("cpu", torch.bfloat16):
        labels = net(inputs).argmax(1)
    options = {"criterion": F.cross_entropy, "precision": "bf16", "batch_size": 500}
    assert (
        tp.evaluate(net, (inputs, labels), metrics={"a": MulticlassAccuracy(100, average="micro")}, **options)["a"] == 1
    )


def test_minus_one_is_a_binary_class_only_in_place_of_zero():
    def accuracy(*labels):
        data = torch.tensor([-2.0, 2.0, 2.0]), torch.tensor(labels)
        return tp.evaluate(nn.Identity(), data, batch_size=2, metrics={"a": tp.Accuracy()})["a"]

    assert accuracy(-1, 1, -1) == pytest.approx(2 / 3)
    with pytest.raises(tp.PipelineError, match="1 of Accuracy's 3 targets are no class"):
        accuracy(0, 1, -1)
