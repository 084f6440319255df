"""ortship export-module --recipe docs/examples/resnet.py:recipe --name resnet"""

import torch
from sklearn.datasets import load_sample_images
from transformers import AutoModelForImageClassification

import flows

MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def crop(photo: torch.Tensor) -> torch.Tensor:
    top, left = (int(torch.randint(side - 224, ())) for side in photo.shape[:2])
    return ((photo[top : top + 224, left : left + 224] / 255 - MEAN) / STD).permute(2, 0, 1)


def recipe() -> flows.Recipe:
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    # Two photographs that come with scikit-learn. Use your own: int8 is calibrated and measured on them.
    photos = [torch.tensor(image) for image in load_sample_images().images]
    samples = [{"pixel_values": torch.stack([crop(photo) for photo in photos])} for _ in range(12)]
    return flows.Recipe(model, samples)
