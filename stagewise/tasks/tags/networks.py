"""The stock networks, from tokens and their counts [text, place] to margins [text, label].

A CPU picks out the few terms and labels that matter. A GPU computes them all instead, as it would
have to be waited for to learn how many were picked.
"""

import hashlib
import json
import math
from itertools import chain
from typing import Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import dropout, embedding, embedding_bag, gelu, normalize

from stagewise.core.nesting import parse_json
from stagewise.core.params import Section
from stagewise.tasks.tags.tokens import PairedTokenizer, Vocabulary, load_weights, transformers_for

MOST_GROUPS = 4  # into which an encoder on a CPU cuts a batch
SMALLEST_GROUP = 16  # texts
BERTS = "bert", "distilbert", "roberta", "xlm-roberta"  # in which every token sees every other

Pooled = tuple[Tensor, Tensor]  # the sum and the maximum, each [text, width]


class Model(Section):
    width: int = Field(96, ge=1, description="For the bag: the size of a term's vector.")
    term_dropout: float = Field(
        0.2, ge=0, lt=1, description="For the bag: the share of terms hidden in training."
    )
    shrinkage: float = Field(
        10, ge=0, description="For the bag: a term in this many documents counts half."
    )
    dropout: float = Field(0.3, ge=0, lt=1, description="Dropout before the labels are scored.")
    backbone: Literal["trained", "frozen", "bias"] = Field(
        "trained", description="For an encoder: train all of it, none of it, or only its biases."
    )
    backbone_lr: float = Field(
        0.03, gt=0, description="For an encoder: its learning rate as a share of train.lr."
    )
    encoded_tokens: int | None = Field(
        None,
        ge=1,
        description="For an encoder beside a bag: in training, it reads only as many texts of a "
        "batch as have this many tokens; null reads all.",
    )
    one_label: bool | Literal["auto"] = Field(
        "auto",
        description="Answer with exactly one label; auto does if train's documents have one each.",
    )
    thresholds: Literal["one", "per_label"] = Field(
        "one",
        description="For many labels: tune one threshold for the best micro F1, or one per label.",
    )


class Tagger(nn.Module):
    """The output layer, which starts at each label's frequency, and a hash of the vocabulary."""

    def __init__(self, vocabulary: Vocabulary, width: int) -> None:
        super().__init__()
        self.output = nn.Linear(width, len(vocabulary.labels))
        self.output.bias.data = 2 * torch.tensor(vocabulary.label_counts) / vocabulary.documents - 1
        digest = hashlib.sha256(json.dumps([vocabulary.labels, vocabulary.terms]).encode())
        self.vocabulary_hash = torch.tensor(list(digest.digest()))

    def get_extra_state(self) -> Tensor:
        return self.vocabulary_hash

    def set_extra_state(self, state: Tensor) -> None:
        """Refuse weights of the right size for other labels, as train.init_from may bring."""
        if not torch.equal(state.cpu(), self.vocabulary_hash):
            raise RuntimeError("the weights are for another vocabulary")


class Mentions(nn.Module):
    """A bonus for each label whose name has words that the text has too."""

    row_of: Tensor
    words: Tensor
    starts: Tensor

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__()
        tokenizer = vocabulary.term_tokenizer
        names = []  # each label's, as tokens
        for label in vocabulary.labels:
            names.append([tokenizer.number(word) for word in tokenizer.terms.words(label)] or [0])
        lengths = torch.tensor([len(name) for name in names])

        # Each term of a name gets a row. All other terms share row 0 with the unknown words.
        named_terms, words = torch.tensor([0, *chain(*names)]).unique(return_inverse=True)
        self.rows = len(named_terms)
        row_of = torch.zeros(tokenizer.size, dtype=torch.long)
        row_of[named_terms] = torch.arange(self.rows)
        self.register_buffer("row_of", row_of, persistent=False)
        self.register_buffer("words", words[1:], persistent=False)
        self.register_buffer("starts", lengths.cumsum(0) - lengths, persistent=False)

        # Model files know these weights by their names.
        self.shared = nn.Parameter(torch.zeros(2))  # for part of a name, and for the whole
        self.own = nn.Parameter(torch.zeros(len(names)))  # each label's, for its whole name

    def forward(self, margins: Tensor, tokens: Tensor, present: Tensor) -> Tensor:
        """Add the bonuses to the margins: on a CPU in place, since few labels get one."""
        in_text = torch.zeros(self.rows, len(tokens), device=tokens.device)
        in_text.scatter_(0, self.row_of[tokens].T, present.T.float())
        in_text[0].zero_()
        shares = embedding_bag(self.words, in_text, self.starts, mode="mean")  # [label, text]
        if not shares.is_cpu:
            whole = (self.shared[1] + self.own) * (shares.T > 0.99)
            return margins + self.shared[0] * shares.T + whole
        labels, texts = shares.nonzero(as_tuple=True)
        share = shares[labels, texts]
        for_whole = self.shared[1] + self.own.index_select(0, labels)
        bonus = self.shared[0] * share + for_whole * (share > 0.99)
        return margins.index_put_((texts, labels), bonus, accumulate=True)


class BagOfTerms(Tagger):
    """Term vectors, pooled twice: their TF-IDF sum finds topics, and their maximum keywords."""

    rarity: Tensor  # each term's inverse document frequency
    trust: Tensor  # what shrinkage leaves of its vector

    def __init__(self, vocabulary: Vocabulary, settings: Model) -> None:
        super().__init__(vocabulary, 2 * settings.width)
        self.settings = settings
        self.mentions = Mentions(vocabulary)
        counts = torch.tensor([vocabulary.documents, *vocabulary.term_counts])
        rarity = vocabulary.term_tokenizer.rarities(vocabulary.documents, vocabulary.term_counts)
        self.register_buffer("rarity", torch.from_numpy(rarity))
        trust = counts / (counts + settings.shrinkage)
        self.register_buffer("trust", trust[:, None], persistent=False)
        self.vectors = nn.Parameter(0.002 * torch.randn(len(counts), settings.width))

    def forward(self, tokens: Tensor, counts: Tensor) -> Tensor:
        present = dropout(counts, self.settings.term_dropout, self.training) > 0
        weights = normalize(present * (1 + counts.clamp(min=1).log()) * self.rarity[tokens])
        pool = self._pool_distinct if tokens.is_cpu else self._pool_padded
        topics, keywords = pool(tokens, present, weights)
        pooled = gelu(torch.cat([topics, 3 * keywords], dim=1))
        margins = self.output(dropout(pooled, self.settings.dropout, self.training))
        return self.mentions(margins.float(), tokens, present)

    def _pool_padded(self, tokens: Tensor, present: Tensor, weights: Tensor) -> Pooled:
        """Pool without embedding_bag, whose maximum has no repeatable gradient on a GPU."""
        vectors = embedding(tokens, self.vectors) * self.trust[tokens]
        present = present[..., None]
        highest = vectors.masked_fill(~present, -torch.inf).max(dim=1).values
        return (weights[..., None] * vectors).sum(dim=1), highest.where(present.any(dim=1), 0)

    def _pool_distinct(self, tokens: Tensor, present: Tensor, weights: Tensor) -> Pooled:
        """Pool from the vectors of only those terms that the batch has."""
        lengths = present.sum(dim=1)
        terms, places = tokens[present].unique(return_inverse=True)
        vectors = self.vectors.index_select(0, terms) * self.trust[terms]
        bags = places, vectors, lengths.cumsum(0) - lengths
        topics = embedding_bag(*bags, mode="sum", per_sample_weights=weights[present])
        return topics, embedding_bag(*bags, mode="max")


class LabelAttention(Tagger):
    """An encoder, whose tokens each label weighs with a query of its own."""

    def __init__(self, vocabulary: Vocabulary, settings: Model, pretrained: bool) -> None:
        assert vocabulary.encoder
        name = vocabulary.encoder["name"]
        with transformers_for(name) as transformers:
            config = transformers.AutoConfig.for_model(**parse_json(vocabulary.encoder["config"]))
            if pretrained:
                backbone = load_weights(name, vocabulary.encoder.get("revision"))
            else:
                options = {"dtype": torch.float32, "trust_remote_code": False}
                backbone = transformers.AutoModel.from_config(config, **options)
        super().__init__(vocabulary, config.hidden_size)
        for part, weight in backbone.named_parameters():
            is_bias = settings.backbone == "bias" and part.endswith("bias")
            weight.requires_grad_(settings.backbone == "trained" or is_bias)
        self.backbone = backbone
        self.dropout = nn.Dropout(settings.dropout)
        self.queries = nn.Linear(config.hidden_size, len(vocabulary.labels), bias=False)
        self.rate_factors = {"backbone.": settings.backbone_lr}

    def forward(self, tokens: Tensor, counts: Tensor) -> Tensor:
        """Encode the texts, on a CPU in groups of like length, as padding costs like words."""
        if not tokens.is_cpu:
            return self._margins(tokens, counts)
        lengths, order = counts.count_nonzero(dim=1).sort(stable=True)
        size = max(SMALLEST_GROUP, math.ceil(len(tokens) / MOST_GROUPS))
        margins = []
        for rows, group_lengths in zip(order.split(size), lengths.split(size), strict=True):
            longest = int(group_lengths[-1])
            margins.append(self._margins(tokens[rows, :longest], counts[rows, :longest]))
        return torch.cat(margins).index_select(0, order.argsort())

    def _margins(self, tokens: Tensor, counts: Tensor) -> Tensor:
        mask, config = counts.long(), self.backbone.config
        if not mask.is_cpu and config.model_type in BERTS and config._attn_implementation == "sdpa":
            mask = mask.bool()[:, None, None]  # or the encoder would look whether there is padding
        states = self.backbone(input_ids=tokens, attention_mask=mask).last_hidden_state
        states = self.dropout(states)
        attention = self.queries(states).masked_fill(counts[..., None] == 0, -torch.inf).softmax(1)
        return (attention * self.output(states)).sum(dim=1)


class EncoderAndBag(nn.Module):
    """An encoder for a text's start, beside a bag of all its terms. Each learns by itself."""

    share: Tensor  # the encoder's, of the margins; it is chosen on validation

    def __init__(self, vocabulary: Vocabulary, settings: Model, pretrained: bool) -> None:
        super().__init__()
        self.encoder = LabelAttention(vocabulary, settings, pretrained)
        self.bag = BagOfTerms(vocabulary, settings)
        self.register_buffer("share", torch.tensor(0.5))
        self.rate_factors = {"encoder.backbone.": settings.backbone_lr}
        self.encoded_tokens = settings.encoded_tokens
        tokenizer = vocabulary.tokenizer
        assert isinstance(tokenizer, PairedTokenizer)
        self.first_term, self.padding = tokenizer.encoder.size, tokenizer.padding
        self.longest = tokenizer.encoder.backend.truncation["max_length"]

    def forward(self, tokens: Tensor, counts: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        """Blend the two parts' margins or, in training, give both."""
        parts = self.parts(tokens, counts)
        return parts if self.training else torch.lerp(*parts, self.share)

    def parts(self, tokens: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """Give the bag's margins and the encoder's, which in training may lack the last texts."""
        is_term = tokens >= self.first_term
        by_bag = self.bag((tokens - self.first_term) * is_term, counts * is_term)
        tokens = tokens.masked_fill(is_term, self.padding)[:, : self.longest]
        counts = counts.masked_fill(is_term, 0)[:, : self.longest]
        if self.training and self.encoded_tokens:
            texts = max(int((counts.sum(dim=1).cumsum(0) <= self.encoded_tokens).sum()), 1)
            tokens, counts = tokens[:texts], counts[:texts]
        return by_bag.float(), self.encoder(tokens, counts).float()
