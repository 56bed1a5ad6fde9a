import torch
from stand_in import require
from stand_in.watch import WATCH, used


class HPUGenericPytorchIterator:
    def __init__(self, mediapipe):
        require(not WATCH.clock_runs, "a pipe was built after the warm-up")
        self.pipe = mediapipe
        mediapipe.build()

    def __iter__(self):
        self.pipe.iter_init()
        return self

    def __next__(self):
        output = self.pipe.run()
        used.add("MediaPipe")
        return [torch.from_numpy(output)]
