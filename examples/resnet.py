"""Tunes a small ResNet's layers on the CPU, swaps them in, and times it before and after."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.utils.benchmark import Timer

from warptune.torch import layer_workloads, swap_layers


class Block(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.first = nn.Conv2d(channels, channels, 3, padding=1)
        self.second = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, x):
        return torch.relu(x + self.second(torch.relu(self.first(x))))


def small_resnet():
    stages = [nn.Conv2d(3, 64, 3, padding=1), Block(64), Block(64)]
    stages += [nn.Conv2d(64, 128, 3, stride=2, padding=1), Block(128), Block(128)]
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))


def milliseconds(model, image):
    timer = Timer(
        "model(image)",
        globals={"model": model, "image": image},
        num_threads=torch.get_num_threads(),
    )
    return 1000 * timer.blocked_autorange(min_run_time=1).median


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", default="24", help="for each distinct layer")
    trials = parser.parse_args().trials
    model = small_resnet().eval().to(memory_format=torch.channels_last)
    image = torch.randn(1, 3, 32, 32).to(memory_format=torch.channels_last)
    expected, before = model(image), milliseconds(model, image)
    with tempfile.TemporaryDirectory() as folder:
        layers = Path(folder, "layers.json")
        layers.write_text(json.dumps([each.to_json() for each in layer_workloads(model, image)]))
        tune = ["tune", layers, "--target", "cpu", "--trials", trials, "-o", folder]
        subprocess.run([sys.executable, "-m", "warptune_service", *tune], check=True)
        print(swap_layers(model, folder, image, strict=True))
    torch.testing.assert_close(model(image), expected, rtol=1e-3, atol=1e-4)
    print(f"the outputs agree; {before:.2f} ms before, {milliseconds(model, image):.2f} ms after")


if __name__ == "__main__":
    with torch.no_grad():
        main()
