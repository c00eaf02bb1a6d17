"""A training script that uses PyTorch Geometric, whose loader collates graphs."""

import torch
from plain import Slow
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader


class Graphs(Slow):
    def __getitem__(self, index):
        nodes = super().__getitem__(index).repeat(2 + index % 3, 1)
        return Data(x=nodes, edge_index=torch.tensor([[0], [1]]), motif=torch.ones(1 + index % 2))


def make_loader():
    return DataLoader(Graphs(256), batch_size=8, shuffle=True, follow_batch=["motif"], num_workers=0)


if __name__ == "__main__":
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in make_loader():
        (model(batch.x).mean() * batch.motif_batch.max()).backward()
        optimizer.step()
    torch.save(model.state_dict(), "checkpoint.pt")
    print("trained")
