"""Builds public models as ONNX, with their inputs beside them: `python benchmarks/public_models.py FOLDER [NAME...]`.

Inputs are small, so that an NPU's simulator gets through them. Exports are at opset 16, which each NPU compiler takes.
"""

import os
import shutil
import sys
import warnings
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import numpy as np
import torch
import transformers as hf
from huggingface_hub import hf_hub_download

TOKENS = 12


class Call(torch.nn.Module):
    """Gives a model plain tensors for its inputs and outputs."""

    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs):
        return self.call(self.model, *inputs)


def image(side):
    return {"pixels": torch.randn(1, 3, side, side)}


def pretrained(kind, name):
    return kind.from_pretrained(name, attn_implementation="eager", dtype=torch.float32)


def first_outputs(count):
    return lambda model, *inputs: model(*inputs).to_tuple()[:count]


def detr():
    """This is DETR on ResNet-50 with seeded weights: loading its published ones needs timm and torchvision."""
    config = hf.DetrConfig(backbone_config=hf.ResNetConfig(out_features=["stage4"]), attn_implementation="eager")
    return hf.DetrForObjectDetection(config), first_outputs(2), image(64)


def segformer():
    """This is SegFormer-B0 with seeded weights: its published ones are not for commercial use."""
    return hf.SegformerForSemanticSegmentation(hf.SegformerConfig(num_labels=19)), first_outputs(1), image(64)


def mobilevit_deeplab():
    """This is DeepLabV3 on MobileViT-XXS, with seeded weights."""
    sizes = {"hidden_sizes": [64, 80, 96], "neck_hidden_sizes": [16, 16, 24, 48, 64, 80, 320], "expand_ratio": 2.0}
    config = hf.MobileViTConfig(**sizes, output_stride=16, num_labels=21, initializer_range=0.2)
    return hf.MobileViTForSemanticSegmentation(config), first_outputs(1), image(80)


def swin():
    model = pretrained(hf.SwinForImageClassification, "microsoft/swin-tiny-patch4-window7-224")
    return model, first_outputs(1), image(224)


def dinov2():
    return pretrained(hf.Dinov2Model, "facebook/dinov2-small"), first_outputs(2), image(56)


def resnet():
    return hf.ResNetForImageClassification.from_pretrained("microsoft/resnet-50"), first_outputs(1), image(64)


def wav2vec2():
    model = pretrained(hf.Wav2Vec2ForCTC, "facebook/wav2vec2-base-960h")
    return model, first_outputs(1), {"audio": torch.randn(1, 3200)}


def whisper_decoder():
    def call(model, tokens, heard):
        return model(tokens, torch.ones_like(tokens), heard, use_cache=False).last_hidden_state

    inputs = {"tokens": torch.randint(1000, (1, 4)), "heard": torch.randn(1, 32, 384)}
    return pretrained(hf.WhisperModel, "openai/whisper-tiny").decoder, call, inputs


def t5_encoder():
    model = pretrained(hf.T5EncoderModel, "google-t5/t5-small")
    return model, first_outputs(1), {"tokens": torch.randint(1000, (1, TOKENS))}


def distilgpt2_with_cache():
    def call(model, token, keys, values):
        cache = hf.DynamicCache()
        for layer in range(len(keys)):
            cache.update(keys[layer], values[layer], layer)
        hidden = model(token, past_key_values=cache).last_hidden_state
        return hidden, *(part for layer in cache.layers for part in (layer.keys, layer.values))

    past = (6, 1, 12, TOKENS, 64)
    inputs = {"token": torch.randint(1000, (1, 1)), "keys": torch.randn(past), "values": torch.randn(past)}
    return pretrained(hf.GPT2Model, "distilbert/distilgpt2"), call, inputs


EXPORTED = {
    build.__name__: build
    for build in (
        *(detr, segformer, mobilevit_deeplab, swin, dinov2, resnet),
        *(wav2vec2, whisper_decoder, t5_encoder, distilgpt2_with_cache),
    )
}


def sentence():
    tokens = torch.randint(1000, 2000, (1, TOKENS)).numpy()
    return {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}


def phonemes():
    """The first and last of the scales are the amounts of noise."""
    tokens = torch.randint(1, 100, (1, TOKENS)).numpy()
    return {"input": tokens, "input_lengths": np.array([TOKENS]), "scales": np.array([0, 1, 0], np.float32)}


DOWNLOADED = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", sentence),
    "minilm_quantised": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx", sentence),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", phonemes),
}


def export(name, path):
    model, call, inputs = EXPORTED[name]()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        arguments = tuple(inputs.values())
        torch.onnx.export(
            Call(model, call).eval(), arguments, path, input_names=[*inputs], opset_version=16, dynamo=False
        )
    return {name: tensor.numpy() for name, tensor in inputs.items()}


def download(name, path):
    repository, file, inputs = DOWNLOADED[name]
    shutil.copyfile(hf_hub_download(repository, file), path)
    return inputs()


def main(folder, *names):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name in names or [*EXPORTED, *DOWNLOADED]:
        torch.manual_seed(0)
        path = Path(folder, f"{name}.onnx")
        inputs = download(name, path) if name in DOWNLOADED else export(name, path)
        np.savez(path.with_suffix(".npz"), **inputs)
        print(path, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
