"""A training script that uses Hydra, which takes the learning rate from the command line."""

import hydra
import torch
from plain import Slow


@hydra.main(version_base=None)
def main(config):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=config.lr)
    for batch in torch.utils.data.DataLoader(Slow(256), batch_size=8, shuffle=True, num_workers=0):
        model(batch).mean().backward()
        optimizer.step()
    torch.save(model.state_dict(), "checkpoint.pt")
    print("trained")


if __name__ == "__main__":
    main()
