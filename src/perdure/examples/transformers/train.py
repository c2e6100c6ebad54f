"""A Hugging Face Trainer that resumes exactly. Run `python train.py`, stop it at any time, and run it again.

A tiny GPT-2 learns to reverse lists of digits, so there is nothing to download.
"""

import argparse

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

import perdure

LENGTH, SEPARATOR = 6, 10
# The loss skips tokens that have this label.
GIVEN = -100


def examples(count: int) -> list[dict[str, list[int]]]:
    return [
        {"input_ids": [*digits, SEPARATOR, *digits[::-1]], "labels": [GIVEN] * (LENGTH + 1) + digits[::-1]}
        for digits in torch.randint(10, (count, LENGTH)).tolist()
    ]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    set_seed(args.seed, deterministic=True)
    tokens = {"vocab_size": SEPARATOR + 1, "bos_token_id": SEPARATOR, "eos_token_id": SEPARATOR}
    model = GPT2LMHeadModel(GPT2Config(**tokens, n_positions=2 * LENGTH + 1, n_embd=32, n_layer=2, n_head=4))
    settings = TrainingArguments(
        "checkpoints",
        num_train_epochs=args.epochs,
        learning_rate=args.lr,
        per_device_train_batch_size=32,
        eval_strategy="epoch",
        save_strategy="no",
        logging_steps=20,
        seed=args.seed,
        report_to="none",
    )
    trainer = Trainer(model, settings, train_dataset=examples(2048), eval_dataset=examples(128))
    result = perdure.fit(trainer)  # Was: trainer.train()
    print(f"steps: {result.global_step}, loss on new lists: {trainer.evaluate()['eval_loss']:.4f}")


if __name__ == "__main__":
    main()
