"""Train a small classifier with Lightning."""

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torch_pjrt  # noqa: F401 (the one added line)


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))
        self.losses = []

    def training_step(self, batch):
        points, labels = batch
        loss = F.cross_entropy(self.layers(points), labels)
        self.log("loss", loss, prog_bar=True)
        self.losses.append(loss.detach())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.02)


def main(accelerator="xla", precision="32-true"):
    lightning.seed_everything(0)
    points = torch.randn(256, 2)
    loader = DataLoader(TensorDataset(points, (points.prod(1) > 0).long()), batch_size=64, shuffle=True)
    model = Classifier()
    trainer = lightning.Trainer(
        accelerator=accelerator, precision=precision, max_epochs=4, logger=False, enable_checkpointing=False
    )
    trainer.fit(model, loader)
    return torch.stack(model.losses)


if __name__ == "__main__":
    losses = main()
    print(f"loss on {losses.device}: {losses[0]:.3f} at first, {losses[-1]:.3f} at the end")
