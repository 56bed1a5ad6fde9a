"""torchvision's ResNet, with a frozen stem, on images whose augmentation draws from all three global generators."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.data import Dataset, Subset
from torchvision.models.resnet import BasicBlock, ResNet
from torchvision.transforms import RandomHorizontalFlip

from mlperf_train.api import Benchmark, Facts, Settings


class PictureSettings(Settings):
    facts = Facts("pictures", metric="log likelihood", higher_is_better=True, target=0)
    batchsize: int = 8
    max_steps: int | None = 3
    eval_steps: int | None = 1
    augment: bool = True


class Images(Dataset):
    def __init__(self, augment):
        self.pixels, self.augment = np.random.default_rng(0).normal(size=(27, 3, 16, 16)), augment

    def __len__(self):
        return len(self.pixels)

    def __getitem__(self, index):
        image = torch.from_numpy(self.pixels[index])
        if self.augment:
            image = RandomHorizontalFlip()(image) * random.uniform(0.5, 1) + np.random.normal()
        return {"real": image, "counted": index % 3}  # The engine has fields with these names too.


class Small(ResNet):
    def _make_layer(self, block, planes, *others, **options):
        return super()._make_layer(block, planes // 32, *others, **options)


class Pictures(Benchmark):
    def datasets(self):
        images = Images(self.settings.augment)
        return Subset(images, range(20)), Subset(images, range(20, 27))

    def model(self):
        torch.manual_seed(1)
        model = Small(BasicBlock, [1, 1, 1, 1], num_classes=3)
        model.fc = torch.nn.Linear(16, 3)
        model.conv1.requires_grad_(False)
        model.bn1.eval()
        return model

    def sample_losses(self, model, batch):
        return F.cross_entropy(model(batch["real"]), batch["counted"], reduction="none")

    def sample_metrics(self, model, batch):
        return -self.sample_losses(model, batch)

    def build_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=self.settings.lr, momentum=0.9)


SETTINGS, BENCHMARK = PictureSettings, Pictures
