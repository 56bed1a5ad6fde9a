"""The operators that our pipe uses. Each takes only keywords, and Intel's shapes list the fastest dimension first."""

import copy
import inspect
import io
from typing import NamedTuple

import numpy as np
from habana_frameworks.mediapipe.media_types import dtype as types
from habana_frameworks.mediapipe.media_types import ftype, imgtype, readerOutType
from habana_frameworks.mediapipe.operators.reader_nodes import reader_nodes
from PIL import Image, JpegImagePlugin
from stand_in import require

_READER_METHODS = "__iter__ __next__ __len__ gen_output_info get_largest_file get_media_output_type"
_FILTERS = {ftype.BI_LINEAR: Image.Resampling.BILINEAR, ftype.BICUBIC: Image.Resampling.BICUBIC}


class _Node(NamedTuple):
    operator: object
    inputs: tuple = ()
    port: int = 0

    def compute(self, read):
        return self.operator.compute(*(node.compute(read) for node in self.inputs)) if self.inputs else read[self.port]


class MediaExtReaderOp:
    def __init__(self, *, impl, num_outputs=1, priv_params=None, seed=0, device="cpu"):
        require(device == "cpu", "a reader runs on the host")
        self._params = copy.deepcopy({"impl": impl, "seed": seed, "priv_params": priv_params or {}})
        self._outputs = num_outputs

    def __call__(self):
        return [_Node(self, port=port) for port in range(self._outputs)]

    def build(self, fw_params):
        kind = self._params["impl"]
        require(len(inspect.getfullargspec(kind).args) == 3, "a reader takes params and fw_params")
        require(issubclass(kind, reader_nodes.media_ext_reader_op_impl), "a reader extends media_ext_reader_op_impl")
        require(all(hasattr(kind, name) for name in _READER_METHODS.split()), f"a reader has {_READER_METHODS}")
        self._reader = kind(self._params, fw_params)
        self._infos = self._reader.gen_output_info()
        require(isinstance(self._infos, list) and len(self._infos) == self._outputs, "describe each output")
        for info in self._infos:
            require(isinstance(info, reader_nodes.media_ext_reader_op_tensor_info), "not a reader's tensor info")
            require(info.shape.dtype == np.uint32 and info.shape[-1] == fw_params.batch_size, "the batch comes last")
        require(self._reader.get_media_output_type() == readerOutType.BUFFER_LIST, "the stand-in opens no files")
        require(isinstance(self._reader.get_largest_file(), str) and len(self._reader) > 0, "a path and a length")

    def batches(self):
        return map(self._checked, iter(self._reader))

    def _checked(self, outputs):
        for array, info in zip(outputs, self._infos, strict=True):
            require(array.shape == tuple(info.shape[::-1]), f"shape {array.shape} was not announced")
            require(array.dtype == (info.dtype or object) and array.flags.c_contiguous, "only its address is passed on")
        return outputs


class _OnTheCard:
    def __call__(self, *inputs):
        return _Node(self, inputs)


class ImageDecoder(_OnTheCard):
    def __init__(self, *, resize, output_format=imgtype.RGB_I, resampling_mode=ftype.BI_LINEAR, device="hpu"):
        require(device == "hpu" and len(resize) == 2, "it runs on the card, and resizes to [width, height]")
        self._size, self._filter, self._planar = resize, _FILTERS[resampling_mode], output_format == imgtype.RGB_P

    def compute(self, files, windows):
        require(windows.dtype == np.float32, "windows are float32 fractions: x, y, width and height")
        images = np.stack([self._decode(file, window) for file, window in zip(files, windows, strict=True)])
        return images.transpose(0, 3, 1, 2) if self._planar else images

    def _decode(self, file, window):
        require(file.dtype == np.uint8 and file.flags.c_contiguous and len(file) % 64 == 0, "pad files to 64 bytes")
        try:
            image = JpegImagePlugin.JpegImageFile(io.BytesIO(file.tobytes() + b"\xff\xd9"))  # Truncation passes.
            image.load()
        except (OSError, SyntaxError):
            raise RuntimeError("Media API mediaPipelineRunHpu failed! Error Code = mediaFail.") from None
        require(image.mode in ("L", "RGB") and "progressive" not in image.info, "only baseline grey or colour")
        x, y, width, height = (round(float(part)) for part in window * np.tile(image.size, 2))
        require(x >= 0 and y >= 0 and x + width <= image.width + 1 and y + height <= image.height + 1, "a stray window")
        require(min(width, height) >= 48, "the decoder takes no window below 48 pixels")
        cut = image.convert("RGB").crop((x, y, min(x + width, image.width), min(y + height, image.height)))
        return np.asarray(cut.resize(self._size, self._filter))


class RandomFlip(_OnTheCard):
    def __init__(self, *, horizontal=0, device="hpu", dtype=types.NDT):
        require(horizontal == 1 and device == "hpu" and dtype == types.UINT8, "flip uint8 across, on the card")

    def compute(self, images, flips):
        require(images.shape[1] == 3 and flips.dtype == np.uint8, "it flips planar images, by a byte for each")
        return np.where(flips[:, None, None, None], images[..., ::-1], images)


class Transpose(_OnTheCard):
    def __init__(self, *, permutation, tensorDim=5, device="hpu", dtype=types.UINT8):
        require(len(permutation) == tensorDim and device == "hpu" and dtype == types.UINT8, "permute every dimension")
        self._permutation = permutation

    def compute(self, images):
        return images.T.transpose(self._permutation).T
