"""The constants of Intel's that our pipe uses."""

from types import SimpleNamespace

dtype = SimpleNamespace(NDT="", UINT8="uint8", UINT32="uint32", FLOAT32="float32")
ftype = SimpleNamespace(BI_LINEAR=3, BICUBIC=4)
imgtype = SimpleNamespace(RGB_I="rgb-i", RGB_P="rgb-p")
readerOutType = SimpleNamespace(FILE_LIST=0, BUFFER_LIST=1)
