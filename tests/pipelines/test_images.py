"""Images: where they come from, how they are turned and resized, and broken ones."""

import io
import struct
import threading
import zlib
from http.server import BaseHTTPRequestHandler, HTTPServer

import fsspec
import numpy as np
import pytest
from PIL import Image, ImageOps

from flowrt.errors import InvalidArgument
from flowrt.pipelines import pipeline
from tests.pipelines.folders import LABELS, image_folder
from tests.support import options, parse

PIXELS = np.random.default_rng(0).integers(256, size=(12, 20, 3), dtype=np.uint8)
UNCHANGED = {"do_resize": False, "do_rescale": False, "do_normalize": False}


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def plain(colour):
    return Image.new("RGB", (9, 7), {"green": "lime"}.get(colour, colour))


def claiming(width, height):
    """A small PNG whose header states this size."""
    data = saved(plain("red"))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.fixture(scope="module")
def classify(tmp_path_factory):
    return pipeline("classify", image_folder(tmp_path_factory.mktemp("classify")))


@pytest.fixture
def fed(tmp_path):
    """What the model gets for an image, with channels last."""

    def pixels(image, config, width):
        folder = image_folder(tmp_path, "pixels", {"preprocessor_config.json": config})
        [row] = pipeline("embed", folder, normalize=False)([image])["embedding"]
        return row.reshape(3, -1, width).transpose(1, 2, 0)

    return pixels


def test_every_source(classify, tmp_path):
    plain("red").save(path := tmp_path / "a [1].jpg")
    fsspec.filesystem("memory").pipe(f"{tmp_path}/b.png", saved(plain("blue")))
    sources = [path, str(path), f"memory://{tmp_path}/b.png", saved(plain("green"), "WEBP")]
    sources += [
        plain("blue").convert("P"),
        np.asarray(plain("green")),
        plain("red").convert("CMYK"),
    ]
    sources += [{"bytes": saved(plain("blue").convert("RGBA")), "path": "gone.png"}]
    expected = ["red", "red", "blue", "green", "blue", "green", "red", "blue"]
    assert classify(sources)["label"] == expected
    assert [classify(source)["label"][0] for source in sources[:-1]] == expected[:-1]


def test_a_web_servers_failure_is_not_called_a_missing_file(classify):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(int(self.path[1:4]))

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for status, reason in ((404, "no such file"), (503, "the server answered with status 503")):
            with pytest.raises(InvalidArgument, match=f"{status}.png': {reason}$"):
                classify([f"http://127.0.0.1:{server.server_port}/{status}.png?signature=secret"])
        server.shutdown()


def test_a_folder_gives_its_paths_too(classify, tmp_path):
    (tmp_path / "below").mkdir()
    (tmp_path / "notes.txt").write_text("not an image")
    paths = [tmp_path / name for name in ("2.PNG", "10.jpg", "below/1.png")]
    for path, colour in zip(paths, LABELS, strict=True):
        plain(colour).save(path)
    result = classify(tmp_path)
    assert (result["path"], result["label"]) == ([*map(str, paths)], LABELS)
    assert classify(tmp_path / "*.jpg")["path"] == [str(paths[1])]


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation(classify, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = saved(Image.fromarray(PIXELS), exif=exif)
    upright = classify.load_image(file)
    np.testing.assert_array_equal(upright, ImageOps.exif_transpose(Image.open(io.BytesIO(file))))
    np.testing.assert_array_equal(classify.load_image(upright), upright)


def test_an_odd_tag_does_not_spoil_a_turned_photograph(fed):
    """Its resolution is text, where the standard asks for a fraction."""
    tags = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    pixels = fed(saved(Image.fromarray(PIXELS), exif=exif), UNCHANGED, 12)
    np.testing.assert_array_equal(pixels, np.rot90(PIXELS, -1))


def test_16_bit_grey_is_scaled(fed):
    pixels = fed(saved(Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257)), UNCHANGED, 20)
    np.testing.assert_array_equal(pixels, PIXELS[..., [0, 0, 0]])


@pytest.mark.parametrize(
    ("config", "size", "box"),
    [
        ({"size": 8}, (8, 8), (0, 0, 8, 8)),
        ({"size": {"height": 4, "width": 6}}, (6, 4), (0, 0, 6, 4)),
        (
            {"size": {"shortest_edge": 6}, "do_center_crop": True, "crop_size": 5},
            (10, 6),
            (2, 0, 7, 5),
        ),
        ({"feature_extractor_type": "ConvNextFeatureExtractor", "size": 7}, (13, 8), (3, 0, 10, 7)),
    ],
)
def test_resizing_and_scaling(fed, config, size, box):
    mean, deviation = [0.1, 0.2, 0.3], [0.4, 0.5, 0.6]
    config = config | {"resample": 3, "image_mean": mean, "image_std": deviation}
    resized = np.asarray(Image.fromarray(PIXELS).resize(size, Image.BICUBIC).crop(box))
    expected = (resized / 255 - mean) / deviation
    np.testing.assert_allclose(fed(PIXELS, config, box[2] - box[0]), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("mode", "size", "box"), [("center", (15, 9), (4, 2, 10, 8)), ("squash", (9, 9), (2, 2, 8, 8))]
)
def test_a_timm_folder(tmp_path, caplog, mode, size, box):
    recipe = {"input_size": [3, 6, 6], "crop_pct": 0.65, "crop_mode": mode, "mean": [0.1] * 3}
    config = {"pretrained_cfg": recipe | {"std": [2] * 3}, "label_names": LABELS}
    files = {"preprocessor_config.json": None, "config.json": config}
    embed = pipeline("embed", image_folder(tmp_path, "pixels", files), normalize=False)
    resized = np.asarray(Image.fromarray(PIXELS).resize(size, Image.BICUBIC).crop(box))
    expected = (resized.transpose(2, 0, 1).ravel() / 255 - 0.1) / 2
    np.testing.assert_allclose(embed([PIXELS])["embedding"], [expected], atol=1e-6)
    assert pipeline("classify", image_folder(tmp_path, files=files)).labels == LABELS
    assert caplog.messages == []


def test_images_are_decoded_side_by_side_and_keep_their_order(tmp_path, monkeypatch):
    classify = pipeline("classify", image_folder(tmp_path), options(num_threads=2))
    meeting, load = threading.Barrier(2, timeout=120), classify.load_image
    monkeypatch.setattr(classify, "load_image", lambda image: (meeting.wait(), load(image))[1])
    assert classify([saved(plain(colour)) for colour in LABELS * 2])["label"] == LABELS * 2


def test_a_lone_model_gets_the_usual_recipe_at_its_own_size(tmp_path, caplog):
    model = parse("g (float[1, 7, 7, 3] x) => (float[1, 147] y) { y = Flatten(x) }")
    folder = image_folder(tmp_path, files={"model.onnx": model, "preprocessor_config.json": None})
    embed = pipeline("embed", folder, preprocessor={"image_std": 2})
    resized = np.asarray(Image.fromarray(PIXELS).resize((13, 8), Image.BILINEAR))[:7, 3:10]
    expected = (resized / 255 - [0.485, 0.456, 0.406]) / 2
    np.testing.assert_allclose(embed([PIXELS] * 2)["embedding"], [expected.ravel()] * 2, atol=1e-6)
    assert "'image_mean': [0.485" in caplog.text
    assert "image_std" not in caplog.text


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize(
    ("image", "message"),
    [
        (None, "is null"),
        (7, "is int, not a path or bytes"),
        (b"", "is damaged, or is none of JPEG"),
        (saved(plain("red"), "EPS"), "is none of JPEG"),
        (saved(Image.fromarray(PIXELS))[:200], "is damaged: .*truncated"),
        (claiming(12_000, 12_000), "12,000 by 12,000 pixels; the limit is"),
        (claiming(60_000, 60_000), "over the limit of 134,217,728 pixels"),
        (np.zeros((3, 8, 8), np.float32), "must be uint8"),
        (PIXELS[..., :2], r"must be uint8\[height, width, 3\]"),
        ("no such.jpg", "cannot read 'no such.jpg': no such file"),
    ],
    ids=range(10),
)
def test_bad_images(classify, image, message):
    with pytest.raises(InvalidArgument, match=f"row 1: .*{message}"):
        classify([PIXELS, image])


def test_a_sliver_is_not_resized_to_gigabytes(fed):
    with pytest.raises(InvalidArgument, match="resized from 60,000 by 1"):
        fed(Image.new("RGB", (60_000, 1)), {"size": {"shortest_edge": 224}}, 224)


def test_paths_can_be_refused(classify, tmp_path, monkeypatch):
    plain("red").save(path := tmp_path / "a.png")
    monkeypatch.setattr(classify, "allow_paths", False)
    for data in ([str(path)], [{"path": str(path)}], tmp_path):
        with pytest.raises(InvalidArgument, match="as its bytes"):
            classify(data)
    assert classify([path.read_bytes()])["label"] == ["red"]
