"""Tiny models of each common kind. Importing this module does not import torch."""

KINDS = ("mlp", "cnn", "lstm", "transformer", "compiled")


def _model_and_batch(kind):
    import torch
    from torch import nn

    if kind == "cnn":
        layers = [nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)]
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64, 2)), torch.randn(2, 3, 8, 8)
    if kind == "lstm":
        return nn.LSTM(4, 6, num_layers=2), torch.randn(3, 2, 4)
    if kind == "transformer":
        return nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True), torch.randn(
            2, 5, 8
        )
    mlp = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
    return torch.compile(mlp, fullgraph=True) if kind == "compiled" else mlp, torch.randn(5, 8)


def training_step(kind):
    """A function that trains for one step, given the profiler module whose ranges it should use.

    It has run already, so that compilation and the optimizer's first step are over.
    """
    import torch

    torch.manual_seed(0)
    model, batch = _model_and_batch(kind)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    def step(profiler):
        with profiler.record_function("forward"):
            output = model(batch)
            loss = (output[0] if kind == "lstm" else output).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(2):
        step(torch.profiler)
    return step
