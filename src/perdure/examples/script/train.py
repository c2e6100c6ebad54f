"""An ordinary training script, with one changed line. Stop it at any time, and run the same command to resume."""

import argparse
import copy

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import perdure

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=200)
parser.add_argument("--lr", type=float, default=1e-3)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

torch.manual_seed(args.seed)  # This code runs again at every resume, and must produce the same split.
digits = load_digits()
images, labels = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
train_set, val_set = random_split(TensorDataset(images, labels), [0.8, 0.2])
loader = DataLoader(train_set, batch_size=64, shuffle=True)

model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)
best_accuracy, best_weights = 0.0, model.state_dict()

for epoch in perdure.loop(range(1, args.epochs + 1)):  # Was: for epoch in range(1, args.epochs + 1)
    model.train()
    for x, y in loader:
        loss = nn.functional.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    scheduler.step()

    model.eval()
    with torch.no_grad():
        hits = model(images[val_set.indices]).argmax(1) == labels[val_set.indices]
    accuracy = float(hits.float().mean())
    if accuracy > best_accuracy:
        best_accuracy, best_weights = accuracy, copy.deepcopy(model.state_dict())
    perdure.log({"val/accuracy": accuracy}, loss=loss)  # Optional: shown by `perdure status` and in reports.
    if epoch % 20 == 0:
        print(f"epoch {epoch}: loss {loss.item():.4f}, validation accuracy {accuracy:.4f}")

torch.save(best_weights, "best.pt")
print(f"The best validation accuracy was {best_accuracy:.4f}. Its weights are in best.pt.")
