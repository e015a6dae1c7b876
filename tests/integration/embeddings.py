"""A tiny model of sentence-transformers, with a loss that has parameters of its own."""

import torch
from integration.trainers import arguments

WORDS = ["red", "green", "blue", "fox", "snail", "crow"]


def parts(**changes):
    """The model, the arguments, the data and the loss."""
    from datasets import Dataset
    from sentence_transformers import SentenceTransformer, SentenceTransformerTrainingArguments
    from sentence_transformers.sentence_transformer.losses import SoftmaxLoss
    from sentence_transformers.sentence_transformer.modules import Dense, StaticEmbedding
    from tokenizers import Tokenizer, models, pre_tokenizers

    torch.manual_seed(0)
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, WORDS[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    modules = [StaticEmbedding(tokenizer, embedding_dim=16), Dense(16, 8)]
    model = SentenceTransformer(modules=modules, device="cpu")
    model.model_card_data.local_files_only = True
    rows = [
        {"first": f"{one} {other}", "second": other, "label": int(one < other)}
        for one in WORDS
        for other in WORDS
    ]
    args = arguments(SentenceTransformerTrainingArguments, **changes)
    return model, args, Dataset.from_list(rows), SoftmaxLoss(model, 8, num_labels=2)
