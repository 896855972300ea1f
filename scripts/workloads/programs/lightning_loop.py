"""Fits a model with Lightning, fed by worker processes."""

import lightning
import torch


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(32, 1)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    torch.manual_seed(0)
    rows = torch.utils.data.TensorDataset(torch.randn(400, 32), torch.randn(400, 1))
    model = Regression()
    trainer = lightning.Trainer(accelerator="cpu", barebones=True, max_epochs=2)
    trainer.fit(model, torch.utils.data.DataLoader(rows, batch_size=8, num_workers=2))
    print(f"weights {model.layer.weight.sum().item():.4f}")
