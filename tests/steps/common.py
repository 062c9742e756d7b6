"""Items, and what one plain process makes of them: a sample at a time, from the model's whole logits."""

import torch
import torch.nn.functional as F

from tests.models import VOCABULARY, tiny


def decoder(family="llama", **options):
    """With weights large enough that a token's context matters."""
    return tiny(family, **{"initializer_range": 0.1} | options)


def make_items(lengths, seed=0):
    """The first third of each is a prompt. A tuple of lengths makes a list item."""
    generator = torch.Generator().manual_seed(seed)

    def sample(length):
        ids = torch.randint(3, VOCABULARY, (length,), generator=generator).tolist()
        return {"input_ids": ids, "labels": [-100] * (length // 3) + ids[length // 3 :], "weight": 1 + length % 3}

    return [list(map(sample, length)) if isinstance(length, tuple) else sample(length) for length in lengths]


def plain_log_probs(model, item):
    if isinstance(item, list):
        return [plain_log_probs(model, sample) for sample in item]
    ids, labels = torch.as_tensor(item["input_ids"]), torch.as_tensor(item["labels"])[1:]
    outputs = model(ids[None])
    logits = getattr(outputs, "logits", outputs)[0, -len(ids) : -1]
    return logits.float().log_softmax(-1)[labels != -100].gather(1, labels[labels != -100, None])[:, 0]


def flat(log_probs):
    return torch.cat(list(map(flat, log_probs))) if isinstance(log_probs, list) else log_probs.cpu()


def plain_loss(model, items, loss_fn=None):
    log_probs = [plain_log_probs(model, item) for item in items]
    return -flat(log_probs).mean() if loss_fn is None else sum(map(loss_fn, items, log_probs))


def pairwise(pair, log_probs):
    """Not linear in either side, and each token has a signed weight of its own."""
    first, second = ((side * torch.arange(len(side), device=side.device).sin()).sum() for side in log_probs)
    return -F.logsigmoid(0.1 * (first - second)) * pair[0]["weight"]
