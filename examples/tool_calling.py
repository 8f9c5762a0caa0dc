"""Trains a tokenizer and a tiny classifier that decides whether to call a tool, and which. It runs on a CPU.

python examples/tool_calling.py [--out runs/tool_calling]
"""

import argparse
from collections import Counter
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from streamdata.trm import TRMTokenizer, TRMToolCallingDataset, create_dataloader

DATA = Path(__file__).parent / "data" / "tool_calls"
ROLES = 4


class Classifier(nn.Module):
    """Token plus role embeddings, pooled over the conversation, with a head for each label."""

    def __init__(self, vocab_size, num_tools, width=64):
        super().__init__()
        self.tokens, self.roles = nn.Embedding(vocab_size, width), nn.Embedding(ROLES, width)
        for embedding in (self.tokens, self.roles):
            nn.init.normal_(embedding.weight, std=0.02)
        self.features = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Dropout(0.2))
        self.decision, self.tool = nn.Linear(width, 2), nn.Linear(width, num_tools)

    def forward(self, input_ids, attention_mask, role_ids):
        features = self.features(self.tokens(input_ids) + self.roles(role_ids))
        pooled = (features * attention_mask[..., None]).amax(dim=1)
        return self.decision(pooled), self.tool(pooled)


def predict(model, batch):
    return model(batch["input_ids"], batch["attention_mask"], batch["role_ids"])


def fit(model, dataset, epochs):
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    loader = create_dataloader(dataset, batch_size=32, seed=0)
    for _ in range(epochs):
        for batch in loader:
            decisions, tools = predict(model, batch)
            # Summed, since a batch of direct answers alone has no tool label to take the mean over.
            loss = cross_entropy(decisions, batch["decision_labels"], reduction="sum")
            loss += cross_entropy(tools, batch["tool_name_labels"], ignore_index=-1, reduction="sum")
            optimizer.zero_grad()
            (loss / len(decisions)).backward()
            optimizer.step()


@torch.no_grad()
def report(model, dataset):
    model.eval()
    (batch,) = create_dataloader(dataset, batch_size=len(dataset), shuffle=False)
    decisions, tools = predict(model, batch)
    calls = batch["decision_labels"] == 1
    for name, scores, labels in (
        ("decision", decisions, batch["decision_labels"]),
        ("tool", tools[calls], batch["tool_name_labels"][calls]),
    ):
        accuracy = (scores.argmax(dim=1) == labels).float().mean()
        majority = max(Counter(labels.tolist()).values()) / len(labels)
        print(f"{name}: accuracy {accuracy:.2f}, majority class {majority:.2f}, on {len(labels)} held-out samples")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/tool_calling"))
    parser.add_argument("--epochs", type=int, default=10)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the model is too small to gain from more

    tokenizer = TRMTokenizer.train([DATA / "train.jsonl"], arguments.out / "trm", vocab_size=700)
    train = TRMToolCallingDataset(DATA / "train.jsonl", tokenizer, max_seq_len=128)
    train.save_tool_mapping(arguments.out / "tools.json")
    validation = TRMToolCallingDataset(
        DATA / "validation.jsonl", tokenizer, max_seq_len=128, tool_name_to_id=train.tool_name_to_id
    )
    print(train.get_label_statistics())

    model = Classifier(tokenizer.vocab_size, len(train.tool_name_to_id))
    fit(model, train, arguments.epochs)
    report(model, validation)


if __name__ == "__main__":
    main()
