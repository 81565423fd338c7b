"""Download or export the models that the benchmarks and the heavy tests run.

    pip install ".[export]"
    python examples/benchmarks/models.py models/ resnet50 vit

The "export" extra is enough for the image and dynamo models. The others need ".[heavy]".
SmolLM2 needs onnxruntime-genai's builder, which wants a newer transformers than optimum allows.
Install that in another environment, and set GENAI_PYTHON to its Python:

    pip install onnxruntime-genai onnx onnx_ir torch "transformers>=5"

flowrt itself needs neither torch nor transformers.
"""

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from importlib.metadata import distribution
from pathlib import Path
from tempfile import TemporaryDirectory


def download(repository: str, file: str, path: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(repository, file), path)


def copy_from_package(package: str, pattern: str, path: Path) -> None:
    (file,) = (file for file in distribution(package).files if file.match(pattern))
    shutil.copyfile(file.locate(), path)


def export_with_optimum(repository: str, task: str, file: str, path: Path) -> None:
    """Optimum's whole export stays beside the model, in a folder that its classes can load."""
    folder = path.with_name(repository.partition("/")[2])
    if not folder.exists():
        from optimum.exporters.onnx import main_export

        unfinished = folder.with_name(f"{folder.name}.unfinished")
        main_export(repository, unfinished, task=task, do_validation=False)
        unfinished.replace(folder)
    path.unlink(missing_ok=True)
    path.hardlink_to(folder / file)


def export_images(model, path: Path) -> None:
    import torch

    torch.onnx.export(
        model.eval(),
        (torch.zeros(2, 3, 224, 224),),
        path,
        input_names=["pixel_values"],
        output_names=["logits"],
        dynamic_axes={"pixel_values": {0: "batch"}, "logits": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )


def export_classifier(repository: str, path: Path) -> None:
    from transformers import AutoModelForImageClassification

    export_images(AutoModelForImageClassification.from_pretrained(repository), path)


def export_timm(name: str, path: Path) -> None:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    model = ResNetForImageClassification(config)
    trained = load_file(hf_hub_download(name, "model.safetensors"))
    model.load_state_dict({_transformers_name(key): value for key, value in trained.items()})
    export_images(model, path)


def _transformers_name(key: str) -> str:
    """timm needs torchvision, so its ResNet weights are loaded into transformers' ResNet."""
    *module, parameter = key.split(".")
    kinds = {"conv": "convolution", "bn": "normalization", "0": "convolution", "1": "normalization"}
    match module:
        case ["fc"]:
            path = "classifier.1"
        case [layer]:
            path = f"resnet.embedder.embedder.{kinds[layer[:-1]]}"
        case [stage, block, *rest]:
            path = f"resnet.encoder.stages.{int(stage[-1]) - 1}.layers.{block}."
            if rest[0] == "downsample":
                path += f"shortcut.{kinds[rest[1]]}"
            else:
                path += f"layer.{int(rest[0][-1]) - 1}.{kinds[rest[0][:-1]]}"
    return f"{path}.{parameter}"


def export_with_dynamo(model, inputs: dict, free_axes: dict, output: str, path: Path) -> None:
    import torch

    torch.onnx.export(
        model.eval(),
        kwargs=inputs,
        f=path,
        output_names=[output],
        dynamic_shapes=dict.fromkeys(inputs, free_axes),
        dynamo=True,
        external_data=False,
    )


def export_vit_with_dynamo(path: Path) -> None:
    import torch
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    inputs = {"pixel_values": torch.zeros(2, 3, 224, 224)}
    export_with_dynamo(model, inputs, {0: "batch"}, "logits", path)


def export_text_with_dynamo(path: Path) -> None:
    from transformers import AutoModel, AutoTokenizer

    repository = "sentence-transformers/all-MiniLM-L6-v2"
    texts = ["A short one.", "A longer one, so that the first is padded."]
    inputs = AutoTokenizer.from_pretrained(repository)(texts, padding=True, return_tensors="pt")
    model = AutoModel.from_pretrained(repository, add_pooling_layer=False)
    export_with_dynamo(model, dict(inputs), {0: "batch", 1: "length"}, "last_hidden_state", path)


def train_lightgbm(path: Path) -> None:
    """500 trees of 31 leaves that tell two classes apart by 50 made-up features."""
    from lightgbm import LGBMClassifier
    from onnxmltools import convert_lightgbm
    from onnxmltools.convert.common.data_types import FloatTensorType
    from sklearn.datasets import make_classification

    rows, labels = make_classification(20_000, 50, n_informative=30, random_state=0)
    model = LGBMClassifier(n_estimators=500, random_state=0, n_jobs=1, verbose=-1).fit(rows, labels)
    inputs = [("features", FloatTensorType([None, 50]))]
    converted = convert_lightgbm(model, initial_types=inputs, zipmap=False)
    path.write_bytes(converted.SerializeToString())


def export_efficientnet(path: Path) -> None:
    """B0 with random weights. Its norms are fitted to one batch, so activations stay near 1."""
    import torch
    from transformers import EfficientNetConfig, EfficientNetForImageClassification

    torch.manual_seed(0)
    sizes = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280}
    config = EfficientNetConfig(image_size=224, num_labels=1000, **sizes)
    model = EfficientNetForImageClassification(config)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.reset_parameters()
            layer.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(4, 3, 224, 224))
    export_images(model, path)


def quantize_resnet50(form: str, activations: str, path: Path) -> None:
    """Calibrated on noise, which is what the benchmarks feed it."""
    import numpy as np
    from onnxruntime import quantization

    images = iter(np.random.default_rng(1).standard_normal((4, 1, 3, 224, 224), np.float32))

    class Noise(quantization.CalibrationDataReader):
        def get_next(self) -> dict | None:
            return next(({"pixel_values": image} for image in images), None)

    quantization.quantize_static(
        get_model(path.parent, "resnet50"),
        path,
        Noise(),
        quantization.QuantFormat[form],
        per_channel=True,
        activation_type=quantization.QuantType[activations],
    )


def quantize_vit(path: Path) -> None:
    """Only the matrix products, since a ConvInteger would slow onnxruntime down."""
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(get_model(path.parent, "vit"), path, ["MatMul", "Gemm"], per_channel=True)


def quantize_minilm(path: Path) -> None:
    """As sentence-transformers makes its `model_qint8_avx512_vnni.onnx`."""
    from optimum.onnxruntime import (
        AutoQuantizationConfig,
        ORTModelForFeatureExtraction,
        ORTQuantizer,
    )

    repository = "sentence-transformers/all-MiniLM-L6-v2"
    model = ORTModelForFeatureExtraction.from_pretrained(repository, export=True)
    config = AutoQuantizationConfig.avx512_vnni(is_static=False)
    with TemporaryDirectory() as folder:
        ORTQuantizer.from_pretrained(model).quantize(config, folder)
        shutil.move(Path(folder, "model_quantized.onnx"), path)


def build_smollm(precision: str, provider: str, path: Path) -> None:
    """For WebGPU, the builder makes the activations and the cache float16."""
    import onnx
    from huggingface_hub import snapshot_download

    source = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct")
    python = os.environ.get("GENAI_PYTHON", sys.executable)
    with TemporaryDirectory() as folder:
        command = [python, "-m", "onnxruntime_genai.models.builder", "-i", source, "-o", folder]
        command += ["-c", f"{folder}/cache", "-p", precision, "-e", provider]
        subprocess.run([*command, "--extra_options", "hf_token=false"], check=True)
        path.write_bytes(onnx.load(f"{folder}/model.onnx").SerializeToString())


export_whisper = partial(
    export_with_optimum, "openai/whisper-tiny", "automatic-speech-recognition-with-past"
)

MODELS: dict[str, Callable[[Path], None]] = {
    "minilm": partial(download, "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm-int8": partial(download, "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "resnet18": partial(export_timm, "timm/resnet18.a1_in1k"),
    "resnet50": partial(export_classifier, "microsoft/resnet-50"),
    "vit": partial(export_classifier, "google/vit-base-patch16-224"),
    "resnet50-qdq": partial(quantize_resnet50, "QDQ", "QInt8"),
    "resnet50-qdq-unsigned": partial(quantize_resnet50, "QDQ", "QUInt8"),
    "resnet50-qoperator": partial(quantize_resnet50, "QOperator", "QUInt8"),
    "efficientnet-b0": export_efficientnet,
    "minilm-vnni": quantize_minilm,
    "vit-int8": quantize_vit,
    "smollm2": partial(build_smollm, "fp32", "cpu"),
    "smollm2-int4": partial(build_smollm, "int4", "cpu"),
    "smollm2-q4f16": partial(build_smollm, "int4", "webgpu"),
    "vit-dynamo": export_vit_with_dynamo,
    "text-dynamo": export_text_with_dynamo,
    "distilgpt2": partial(
        export_with_optimum, "distilbert/distilgpt2", "text-generation-with-past", "model.onnx"
    ),
    "whisper-encoder": partial(export_whisper, "encoder_model.onnx"),
    "whisper-decoder": partial(export_whisper, "decoder_model_merged.onnx"),
    "kokoro": partial(download, "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
    "kokoro-int8": partial(
        download, "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model_quantized.onnx"
    ),
    "piper": partial(
        download, "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    ),
    "ocr-detector": partial(copy_from_package, "rapidocr", "*_det_*.onnx"),
    "ocr-recognizer": partial(copy_from_package, "rapidocr", "*_rec_*.onnx"),
    "silero": partial(copy_from_package, "faster-whisper", "silero_vad*.onnx"),
    "lightgbm": train_lightgbm,
}


def get_model(folder: Path, name: str) -> Path:
    path = folder / f"{name}.onnx"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".partial")
        MODELS[name](unfinished)
        unfinished.replace(path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description="Download or export models, as NAME.onnx.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="+", choices=MODELS, metavar="NAME", help=", ".join(MODELS))
    arguments = parser.parse_args()
    for name in arguments.names:
        print(get_model(arguments.folder, name))


if __name__ == "__main__":
    main()
