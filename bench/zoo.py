"""Common networks that no kernel was written for, with random weights, as PyTorch exports them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Network:
    package: str
    # The name of a model there. For transformers: of its class.
    model: str
    # Of the one input. Two axes are tokens, unless it is sound.
    shape: tuple[int, ...] = (1, 3, 224, 224)
    options: dict[str, Any] = field(default_factory=dict)
    is_sound: bool = False

    @property
    def takes_tokens(self) -> bool:
        return len(self.shape) == 2 and not self.is_sound


WHISPER_TINY = {"d_model": 384, "encoder_layers": 4, "encoder_attention_heads": 6, "encoder_ffn_dim": 1536}
NETWORKS = {
    "resnet18": Network("torchvision", "resnet18"),
    "mobilenet-v2": Network("torchvision", "mobilenet_v2"),
    "mobilenet-v3": Network("torchvision", "mobilenet_v3_large"),
    "efficientnet-b0": Network("torchvision", "efficientnet_b0"),
    "squeezenet": Network("torchvision", "squeezenet1_1"),
    "shufflenet": Network("torchvision", "shufflenet_v2_x1_0"),
    "densenet121": Network("torchvision", "densenet121"),
    "regnet-y": Network("torchvision", "regnet_y_800mf"),
    "lraspp": Network(
        "torchvision", "lraspp_mobilenet_v3_large", (1, 3, 384, 384), {"weights_backbone": None}
    ),
    "convnext": Network("timm", "convnext_nano"),
    "vit-small": Network("timm", "vit_small_patch16_224"),
    "swin-tiny": Network("timm", "swin_tiny_patch4_window7_224"),
    "mobilevit": Network("timm", "mobilevit_xs", (1, 3, 256, 256)),
    "distilbert": Network("transformers", "DistilBertModel", (1, 128)),
    "gpt2-small": Network("transformers", "GPT2Model", (1, 64), {"n_layer": 6, "use_cache": False}),
    "t5-encoder": Network("transformers", "T5EncoderModel", (1, 128)),
    "whisper-encoder": Network(
        "transformers", "WhisperModel", (1, 80, 3000), {**WHISPER_TINY, "decoder_layers": 0}
    ),
    "wav2vec2": Network("transformers", "Wav2Vec2Model", (1, 32000), {"num_hidden_layers": 4}, is_sound=True),
}


def build(network: Network) -> Any:
    if network.package == "torchvision":
        import torchvision

        return torchvision.models.get_model(network.model, **network.options)
    if network.package == "timm":
        import timm

        return timm.create_model(network.model, **network.options)
    import transformers

    kind = getattr(transformers, network.model)
    model = kind(kind.config_class(**network.options))
    return model.encoder if network.model == "WhisperModel" else model


def ready_model(network: Network) -> Any:
    """It takes one tensor and gives one, and is set to evaluate."""
    import torch

    class FirstResult(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = build(network)

        def forward(self, x: Any) -> Any:
            result = (
                self.model(x, attention_mask=torch.ones_like(x)) if x.dtype == torch.int64 else self.model(x)
            )
            return next(iter(result.values())) if isinstance(result, dict) else result

    model = FirstResult()
    for layer in model.modules():
        # An engine could leave out a bias of zeros.
        if isinstance(getattr(layer, "bias", None), torch.Tensor):
            layer.bias.data.normal_(0, 0.02)
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
            layer.weight.data.uniform_(0.3, 0.7)
    if len(network.shape) == 4:
        with torch.no_grad():  # Sets the batch norms' statistics, so that activations keep an ordinary size.
            model.train()(torch.randn(4, *network.shape[1:]))
    return model.eval()


def export(name: str, example: Any, path: Path) -> None:
    import torch

    torch.manual_seed(0)
    model, x = ready_model(NETWORKS[name]), torch.from_numpy(example)
    torch.onnx.export(model, (x,), path, input_names=["x"], dynamo=False, opset_version=17)


def export_as_typed(module: Any, x: Any, file: Any) -> None:
    """The exporter gives fused attention an f32 mask, and would then promote all that follows it to f32."""
    import torch

    choose_attention = getattr(module.model, "set_attn_implementation", lambda name: None)
    usual = getattr(getattr(module.model, "config", None), "_attn_implementation", None)
    choose_attention("eager")
    with torch.no_grad():
        torch.onnx.export(module, (x,), file, input_names=["x"], dynamo=False, opset_version=17)
    choose_attention(usual)
