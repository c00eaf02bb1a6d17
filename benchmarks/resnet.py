"""An ordinary training script, which trains a compiled ResNet-18 on torchvision's ImageFolder on a GPU."""

import argparse
import time

import torch
import torchvision
from torch.utils.data import DataLoader
from workloads import image_folder


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("-j", "--workers", type=int, default=4)
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()

    loader = DataLoader(image_folder(12_800), batch_size=128, shuffle=True, num_workers=args.workers)
    model = torchvision.models.resnet18(num_classes=8).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    model = torch.compile(model)
    for epoch in range(args.epochs):
        began = time.perf_counter()
        for images, labels in loader:
            images = images.cuda(non_blocking=True)
            labels = labels.cuda(non_blocking=True)
            with torch.autocast("cuda", torch.bfloat16):
                loss = torch.nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch + 1}: loss {loss.item():.2f}, {time.perf_counter() - began:.2f} s")


if __name__ == "__main__":
    main()
