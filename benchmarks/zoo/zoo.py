"""Third-party Paddle models at tiny configurations.

``MODELS`` maps a name to a builder. A builder imports its package on first
use and returns ``(layer, args, kwargs)``: the layer is in eval mode, its
weights and inputs are random but seeded, and nothing is downloaded.
``TRAINABLE`` names the models whose train-mode forward and backward also run
on the same inputs; ``scalar_loss`` turns their output into a loss.

Build one model per process when comparing results: importing paddleformers or
paddlenlp replaces ``paddle.to_tensor`` and several ``Tensor`` methods.
"""

import functools
import importlib
from collections.abc import Mapping

import numpy as np
import paddle
from paddle import nn

MODELS = {}
TRAINABLE = []

BATCH = 2
SEQ = 12
VOCAB = 128
CLASSES = 5


def _calibrate(layer, args):
    """Set the batch-norm statistics from one batch.

    With the initial statistics, the eval-mode output of a deep network decays
    to nearly zero, and any comparison against it would pass.
    """
    norms = {item: item._momentum for item in layer.sublayers() if hasattr(item, "_momentum")}
    for norm in norms:
        norm._momentum = 0.0
    layer.train()
    with paddle.no_grad():
        layer(*args)
    for norm, momentum in norms.items():
        norm._momentum = momentum


def model(trainable=True, calibrate=False):
    """Register a builder that returns ``(layer, args)`` or ``(layer, args, kwargs)``."""

    def register(make):
        @functools.wraps(make)
        def build():
            paddle.seed(0)
            np.random.seed(0)
            layer, args, *kwargs = make()
            if calibrate:
                _calibrate(layer, args)
            layer.eval()
            return layer, args, kwargs[0] if kwargs else {}

        MODELS[make.__name__] = build
        if trainable:
            TRAINABLE.append(make.__name__)
        return build

    return register


def tensors(output):
    """Return every tensor in a nested model output, in a stable order."""
    if isinstance(output, paddle.Tensor):
        return [output]
    if isinstance(output, Mapping):
        output = list(output.values())
    if isinstance(output, (list, tuple)):
        return [tensor for item in output for tensor in tensors(item)]
    return []


def scalar_loss(output):
    """Return the model's own loss if it reports one, else a mean square."""
    if isinstance(output, Mapping) and "loss" in output:
        return output["loss"].sum()
    return sum(
        tensor.square().mean()
        for tensor in tensors(output)
        if tensor.is_floating_point() and not tensor.stop_gradient
    )


def _images(size):
    return paddle.randn([BATCH, 3, size, size])


def _tokens(length=SEQ):
    return paddle.randint(3, VOCAB, [BATCH, length])


def _padding_mask():
    mask = np.ones([BATCH, SEQ], "int64")
    mask[-1, -3:] = 0
    return paddle.to_tensor(mask)


# Language models: paddleformers and paddlenlp

DECODER = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}

ENCODER = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
}


def _formers(family, config_name, model_name, **options):
    package = f"paddleformers.transformers.{family}"
    config = getattr(importlib.import_module(f"{package}.configuration"), config_name)
    layer = getattr(importlib.import_module(f"{package}.modeling"), model_name)
    return layer(config(**DECODER, **options, fuse_rms_norm=False))


def _nlp(config_name, model_name, **options):
    # paddlenlp imports a name that the aistudio-sdk releases required by
    # paddleformers no longer have. It is only called to fetch checkpoints.
    from aistudio_sdk import hub

    if not hasattr(hub, "download"):
        hub.download = None

    from paddlenlp import transformers

    config = getattr(transformers, config_name)(**options)
    return getattr(transformers, model_name)(config)


def _causal(layer):
    return layer, (_tokens(),), {"labels": _tokens(), "use_cache": False, "return_dict": True}


def _classifier(layer):
    labels = paddle.randint(0, 2, [BATCH])
    kwargs = {"attention_mask": _padding_mask(), "labels": labels, "return_dict": True}
    return layer, (_tokens(),), kwargs


@model()
def llama():
    return _causal(_formers("llama", "LlamaConfig", "LlamaForCausalLM"))


@model()
def gemma3():
    layer = _formers(
        "gemma3_text",
        "Gemma3TextConfig",
        "Gemma3ForCausalLM",
        head_dim=16,
        sliding_window=4,
        layer_types=["sliding_attention", "full_attention"],
    )
    return _causal(layer)


@model()
def gpt_oss_moe():
    layer = _formers(
        "gpt_oss",
        "GptOssConfig",
        "GptOssForCausalLM",
        head_dim=16,
        num_local_experts=4,
        num_experts_per_tok=2,
        sliding_window=4,
    )
    return _causal(layer)


@model()
def qwen2():
    return _causal(_nlp("Qwen2Config", "Qwen2ForCausalLM", **DECODER))


@model()
def mamba():
    layer = _nlp(
        "MambaConfig",
        "MambaForCausalLM",
        vocab_size=VOCAB,
        hidden_size=32,
        state_size=4,
        num_hidden_layers=2,
    )
    return _causal(layer)


@model()
def gpt():
    return _causal(_nlp("GPTConfig", "GPTForCausalLM", **ENCODER))


@model()
def bert():
    return _classifier(_nlp("BertConfig", "BertForSequenceClassification", **ENCODER))


@model()
def t5():
    layer = _nlp(
        "T5Config",
        "T5ForConditionalGeneration",
        vocab_size=VOCAB,
        d_model=64,
        d_kv=16,
        d_ff=128,
        num_layers=2,
        num_heads=4,
        bos_token_id=0,
    )
    kwargs = {"labels": _tokens(6), "use_cache": False, "return_dict": True}
    return layer, (_tokens(), _padding_mask()), kwargs


@model()
def clip():
    layer = _nlp(
        "CLIPConfig",
        "CLIPModel",
        text_config=ENCODER,
        vision_config={**ENCODER, "image_size": 32, "patch_size": 8},
        projection_dim=32,
    )
    return layer, (_tokens(), _images(32)), {"return_loss": True, "return_dict": True}


class GreedyDecoder(nn.Layer):
    """Extend a prompt one token at a time, reusing the key/value cache."""

    def __init__(self, language_model):
        super().__init__()
        self.language_model = language_model

    def forward(self, input_ids, max_new_tokens):
        pieces = [input_ids]
        cache = None
        for _ in range(max_new_tokens):
            output = self.language_model(
                pieces[-1], past_key_values=cache, use_cache=True, return_dict=True
            )
            cache = output.past_key_values
            pieces.append(output.logits[:, -1].argmax(-1, keepdim=True))
            if (pieces[-1] == DECODER["eos_token_id"]).all():
                break
        return paddle.concat(pieces, axis=1), output.logits


@model(trainable=False)
def llama_greedy_decode():
    layer = GreedyDecoder(_formers("llama", "LlamaConfig", "LlamaForCausalLM"))
    return layer, (_tokens(4),), {"max_new_tokens": 6}


# Image classification: paddleclas


def _clas(module, name, size, **options):
    backbones = importlib.import_module(f"paddleclas.ppcls.arch.backbone.{module}")
    return getattr(backbones, name)(class_num=CLASSES, **options), (_images(size),)


@model()
def vit():
    return _clas(
        "model_zoo.vision_transformer",
        "VisionTransformer",
        32,
        img_size=32,
        patch_size=8,
        embed_dim=48,
        depth=2,
        num_heads=4,
        drop_path_rate=0.1,
    )


@model()
def swin():
    return _clas(
        "legendary_models.swin_transformer",
        "SwinTransformer",
        64,
        img_size=64,
        embed_dim=24,
        depths=[2, 2],
        num_heads=[2, 4],
        window_size=4,
    )


@model(calibrate=True)
def pp_lcnet():
    return _clas("legendary_models.pp_lcnet", "PPLCNet_x0_25", 64, pretrained=False)


@model()
def convnext():
    return _clas(
        "model_zoo.convnext",
        "ConvNeXt",
        64,
        depths=[1, 1, 2, 1],
        dims=[16, 32, 48, 64],
        layer_scale_init_value=0.5,
    )


# Semantic segmentation: paddleseg


@model()
def unet():
    from paddleseg.models import UNet

    return UNet(CLASSES), (_images(32),)


@model(calibrate=True)
def pp_liteseg():
    from paddleseg.models import PPLiteSeg
    from paddleseg.models.backbones.stdcnet import STDCNet

    backbone = STDCNet(base=16, layers=[2, 2, 2])
    layer = PPLiteSeg(
        CLASSES, backbone, cm_out_ch=32, arm_out_chs=[16, 24, 32], seg_head_inter_chs=[16, 16, 16]
    )
    return layer, (_images(128),)


@model()
def segformer():
    from paddleseg.models import SegFormer
    from paddleseg.models.backbones.mix_transformer import MixVisionTransformer

    backbone = MixVisionTransformer(
        patch_size=4, embed_dims=[16, 32, 48, 64], num_heads=[1, 2, 4, 4], depths=[1, 1, 1, 1]
    )
    return SegFormer(CLASSES, backbone, embedding_dim=32, align_corners=False), (_images(64),)


@model()
def deeplabv3p():
    from paddleseg.models import DeepLabV3P
    from paddleseg.models.backbones import ResNet18_vd

    backbone = ResNet18_vd(output_stride=16)
    return DeepLabV3P(CLASSES, backbone), (_images(32),)


# Object detection: paddledet. Eval mode ends in box decoding and
# post-processing, train mode in target assignment and losses.

BOXES = np.array(
    [
        [[4, 6, 40, 44], [24, 20, 60, 58]],
        [[10, 2, 50, 30], [2, 28, 36, 62]],
    ],
    "float32",
)
BOX_CLASSES = np.array([[[0], [3]], [[1], [4]]], "int64")


def _detection_batch(size=64, **targets):
    batch = {
        "image": _images(size),
        "im_shape": paddle.full([BATCH, 2], size, "float32"),
        "scale_factor": paddle.ones([BATCH, 2]),
        **targets,
    }
    return (batch,)


def _padded_targets():
    return {
        "gt_bbox": paddle.to_tensor(BOXES),
        "gt_class": paddle.to_tensor(BOX_CLASSES),
        "pad_gt_mask": paddle.ones([BATCH, 2, 1]),
        "im_id": paddle.arange(BATCH).unsqueeze(1),
        "epoch_id": 100,
    }


def _detr_targets():
    low, high = BOXES[..., :2], BOXES[..., 2:]
    centred = np.concatenate([(low + high) / 2, high - low], axis=-1) / 64
    return {
        "gt_bbox": [paddle.to_tensor(item) for item in centred],
        "gt_class": [paddle.to_tensor(item) for item in BOX_CLASSES],
        "pad_mask": paddle.ones([BATCH, 64, 64]),
    }


def _nms():
    from ppdet.modeling.layers import MultiClassNMS

    return MultiClassNMS(score_threshold=0.005, nms_top_k=50, keep_top_k=10)


def _narrow_resnet(return_idx):
    from ppdet.modeling.backbones.resnet import ResNet

    return ResNet(depth=18, ch_in=16, freeze_at=-1, freeze_norm=False, return_idx=return_idx)


def _channels(layer):
    return [shape.channels for shape in layer.out_shape]


@model(calibrate=True)
def ppyoloe():
    from ppdet import modeling as det

    backbone = det.CSPResNet(width_mult=0.125, depth_mult=0.33, use_large_stem=True)
    neck = det.CustomCSPPAN(_channels(backbone), [64, 32, 16], act="swish", block_num=1, spp=True)
    head = det.PPYOLOEHead(
        _channels(neck),
        CLASSES,
        static_assigner=det.ATSSAssigner(topk=3, num_classes=CLASSES),
        assigner=det.TaskAlignedAssigner(),
        nms=_nms(),
    )
    for conv in [*head.pred_cls, *head.pred_reg]:
        # These start at zero, which would make the boxes ignore the image.
        nn.initializer.Normal(std=0.02)(conv.weight)
    layer = det.PPYOLOE(backbone, neck, head, post_process=None, ssod_loss=None)
    return layer, _detection_batch(**_padded_targets())


@model(trainable=False)
def faster_rcnn():
    from ppdet import modeling as det
    from ppdet.modeling.layers import RCNNBox

    backbone = _narrow_resnet([0, 1, 2, 3])
    neck = det.FPN(_channels(backbone), 16)
    rpn_head = det.RPNHead(
        anchor_generator={
            "anchor_sizes": [[8], [16], [32], [48], [64]],
            "strides": [4, 8, 16, 32, 64],
        },
        test_proposal={"pre_nms_top_n": 50, "post_nms_top_n": 16},
        in_channel=16,
        export_onnx=True,
    )
    # paddledet 2.6 predates 0-D tensors: only its single-image proposal path
    # still runs, and the count that path returns has to be made a vector.
    rpn_head.register_forward_post_hook(lambda _, __, out: (out[0], out[1].reshape([1]), out[2]))
    bbox_head = det.BBoxHead(
        det.TwoFCHead(16, 32, resolution=3),
        in_channel=32,
        roi_extractor={
            "resolution": 3,
            "spatial_scale": [1 / 4, 1 / 8, 1 / 16, 1 / 32, 1 / 64],
            "canonical_size": 32,
            "aligned": True,
        },
        bbox_assigner=None,
        num_classes=CLASSES,
    )
    post_process = det.BBoxPostProcess(CLASSES, RCNNBox(num_classes=CLASSES), _nms())
    # The final rescaling fails for the same reason; the scale here is 1 anyway.
    post_process.get_pred = lambda boxes, count, *_: (boxes, boxes, count)
    layer = det.FasterRCNN(backbone, rpn_head, bbox_head, post_process, neck)
    (batch,) = _detection_batch()
    return layer, ({key: value[:1] for key, value in batch.items()},)


@model()
def detr():
    from ppdet import modeling as det

    backbone = _narrow_resnet([3])
    transformer = det.DETRTransformer(
        num_queries=10,
        backbone_num_channels=_channels(backbone)[-1],
        hidden_dim=32,
        nhead=4,
        num_encoder_layers=1,
        num_decoder_layers=2,
        dim_feedforward=64,
    )
    # DETRLoss modifies its default weights in place, so pass fresh ones.
    weights = {"class": 1, "bbox": 5, "giou": 2, "no_object": 0.1}
    loss = det.DETRLoss(CLASSES, det.HungarianMatcher(), weights)
    head = det.DETRHead(CLASSES, hidden_dim=32, nhead=4, loss=loss)
    post_process = det.DETRBBoxPostProcess(CLASSES, num_top_queries=5)
    return det.DETR(backbone, transformer, head, post_process), _detection_batch(**_detr_targets())


@model(trainable=False)
def yolov3():
    from ppdet import modeling as det
    from ppdet.modeling.layers import YOLOBox

    backbone = det.MobileNet(scale=0.25)
    neck = det.PPYOLOTinyFPN(_channels(backbone), [32, 24, 16], spp=True, drop_block=False)
    head = det.YOLOv3Head(_channels(neck), num_classes=CLASSES, loss=None)
    post_process = det.BBoxPostProcess(CLASSES, YOLOBox(CLASSES), _nms())
    return det.YOLOv3(backbone, neck, head, post_process), _detection_batch()


# paddle.vision and paddle.nn


@model()
def resnet18():
    return paddle.vision.models.resnet18(pretrained=False, num_classes=CLASSES), (_images(64),)


@model(calibrate=True)
def mobilenet_v3():
    layer = paddle.vision.models.mobilenet_v3_small(
        pretrained=False, scale=0.5, num_classes=CLASSES
    )
    return layer, (_images(64),)


@model()
def lstm():
    layer = nn.LSTM(16, 32, num_layers=2, direction="bidirect")
    lengths = paddle.to_tensor([SEQ, SEQ - 3])
    return layer, (paddle.randn([BATCH, SEQ, 16]),), {"sequence_length": lengths}


@model()
def gru_cell_rnn():
    return nn.RNN(nn.GRUCell(16, 32)), (paddle.randn([BATCH, SEQ, 16]),)


@model()
def transformer():
    layer = nn.Transformer(32, 4, num_encoder_layers=2, num_decoder_layers=2, dim_feedforward=64)
    args = (paddle.randn([BATCH, SEQ, 32]), paddle.randn([BATCH, 6, 32]))
    return layer, args, {"tgt_mask": layer.generate_square_subsequent_mask(6)}
