"""The fast path: computes each distinct prefix once, then generates for all unfinished rows together."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from evaluate.models.engine.attention import Layout, PoolCache, Span, pooled
from evaluate.models.engine.drafts import Draft, advance, guesses
from evaluate.models.engine.prefix_tree import PrefixTree
from evaluate.models.engine.prompts import TokenizedPrompt

_LOGIT_ROWS = 64
"""Logits are computed for so many rows at a time, since each row is as long as the vocabulary."""
_MOST_SLOTS = 2**20
"""A tiny model would otherwise get so many slots that listing them takes long."""


@dataclass(frozen=True, slots=True)
class _PassSize:
    """How prompts go through the decoder: so many tokens in a pass, whose queries attend in blocks."""

    tokens: int
    block: int


_ON_CPU = _PassSize(tokens=512, block=16)
_ON_ACCELERATOR = _PassSize(tokens=8192, block=128)


@dataclass(frozen=True, slots=True)
class Prediction:
    """A token, and the slot of the token before it, whose logits predict it."""

    slot: int
    token: int


@dataclass(frozen=True, slots=True)
class _Piece:
    """The part of a prompt that one pass computes."""

    prompt: TokenizedPrompt
    span: Span

    @property
    def tokens(self) -> list[int]:
        return self.prompt.tokens[self.span.start : self.span.end]

    @property
    def positions(self) -> Tensor:
        return self.prompt.positions[:, self.span.start : self.span.end]


@dataclass(slots=True)
class _NextToken:
    """A written or guessed token that the next pass computes."""

    token: int
    position: int
    path: list[int]
    """The slots of all tokens up to it. The last is its own."""


@dataclass(slots=True)
class Work:
    """Tokens and sequences that went through the decoder, for progress, benchmarks and tests."""

    tokens: int = 0
    attended: int = 0
    logits: int = 0
    prompts: int = 0
    replies: int = 0


class _Writing:
    """A reply under way, with the slots of its prompt and of its tokens so far."""

    def __init__(self, draft: Draft, prompt: TokenizedPrompt, path: list[int]) -> None:
        self.draft = draft
        self.prompt = prompt
        self.path = path
        self.last_position = int(prompt.positions.max())
        self.guessed: dict[tuple[int, ...], int] = {}
        """For each way in which the reply was guessed to go on, the slot of its last token."""

    def accept_guess(self) -> bool:
        """Tells whether the newest token has been computed already, in which case its slot joins the path."""
        if self.draft.done or tuple(self.draft.tokens) not in self.guessed:
            return False
        self.path.append(self.guessed.pop(tuple(self.draft.tokens)))
        return True


def token_bytes(model: Any) -> int:
    """Says how much memory one token takes: its keys and values in all layers, and its last hidden state."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    keys_and_values = 2 * config.num_hidden_layers * heads * size
    return int((keys_and_values + config.hidden_size) * model.dtype.itemsize)


class Decoder:
    def __init__(self, model: Any, memory_bytes: int) -> None:
        self._model = model
        self._decoder = model.get_decoder()
        config = model.config.get_text_config()
        self.capacity = min(memory_bytes // token_bytes(model), _MOST_SLOTS)
        size = _ON_CPU if model.device.type == "cpu" else _ON_ACCELERATOR
        self.pass_tokens = size.tokens
        self._block = size.block
        self.guess_tokens = 8
        """A pass of so few tokens takes little longer than one of a single token, so guesses fill it up."""
        self._closing: int | None = None
        """The last token but one of the latest reply, such as a full stop. The next reply may well end in it too."""
        self._hidden_size = config.hidden_size
        self.work = Work()
        self.forget()

    def forget(self) -> None:
        """Drop all keys and values."""
        self._tree = PrefixTree(self.capacity)
        self._cache = PoolCache(self.capacity)
        self._hidden: Tensor | None = None

    def prefill(self, prompts: Sequence[TokenizedPrompt]) -> list[list[int]]:
        """Compute what is not yet known of the prompts, and return their slots. Together they must fit the pool."""
        for prompt in prompts:  # what the batch needs is then the last to be evicted
            self._tree.match(prompt.keys)
        paths: list[list[int]] = []
        pieces: list[_Piece] = []
        room = self.pass_tokens
        for prompt in prompts:
            path, start = self._tree.insert(prompt.keys)
            paths.append(path)
            while start < len(path):
                end = prompt.cut_at_or_after(min(len(path), start + room))
                pieces.append(_Piece(prompt, Span(path, start, end, prompt.two_way)))
                room -= end - start
                start = end
                if room <= 0:
                    self._prefill_pass(pieces)
                    pieces = []
                    room = self.pass_tokens
            self.work.prompts += 1
        if pieces:
            self._prefill_pass(pieces)
        return paths

    def logits(self, slots: list[int]) -> Tensor:
        """Computes the logits that follow the tokens in these slots."""
        assert self._hidden is not None
        self.work.logits += len(slots)
        logits: Tensor = self._model.get_output_embeddings()(self._hidden[slots])
        return logits

    def logprobs(self, wanted: set[Prediction]) -> dict[Prediction, float]:
        """Computes the log-probability of each prediction."""
        by_slot: dict[int, list[Prediction]] = {}
        for prediction in wanted:
            by_slot.setdefault(prediction.slot, []).append(prediction)
        slots = sorted(by_slot)
        found: dict[Prediction, float] = {}
        for first in range(0, len(slots), _LOGIT_ROWS):
            some = slots[first : first + _LOGIT_ROWS]
            rows = self.logits(some).float().log_softmax(-1).cpu()
            for slot, row in zip(some, rows, strict=True):
                for prediction in by_slot[slot]:
                    found[prediction] = float(row[prediction.token])
        return found

    def generate(self, drafts: Sequence[Draft], prompts: Sequence[TokenizedPrompt], paths: Sequence[list[int]]) -> None:
        """Writes each draft to its end. `paths` are the prompts' slots, as `prefill` returned them."""
        rows = [_Writing(draft, prompt, list(path)) for draft, prompt, path in zip(drafts, prompts, paths, strict=True)]
        live = rows
        while live:
            self._advance(live)
            self.work.replies += sum(row.draft.done for row in live)
            live = [row for row in live if not row.draft.done]
            if live:
                self._decode_pass(live)
        for row in rows:
            self._tree.release(row.path[len(row.prompt.tokens) :])
            if len(row.draft.tokens) > 1:
                self._closing = row.draft.tokens[-2]

    def _advance(self, live: list[_Writing]) -> None:
        """Each row gets its next token, and one more for each token that had been guessed rightly."""
        for first in range(0, len(live), _LOGIT_ROWS):
            rows = live[first : first + _LOGIT_ROWS]
            slots = [slot for row in rows for slot in (row.path[-1], *row.guessed.values())]
            logits = self.logits(slots)
            place_of = {slot: place for place, slot in enumerate(slots)}
            going_on = rows
            while going_on:
                places = [place_of[row.path[-1]] for row in going_on]
                advance([row.draft for row in going_on], logits[places])
                going_on = [row for row in going_on if row.accept_guess()]
            for row in rows:
                self._tree.release(list(row.guessed.values()))

    def _decode_pass(self, live: list[_Writing]) -> None:
        """Computes each row's newest token, and fills the pass up with guesses of what follows.

        A guessed token is computed as a row of its own, exactly as it would be in a later pass.
        """
        guesses_a_row = max(0, self.guess_tokens // len(live) - 1)
        inputs: list[_NextToken] = []
        for row in live:
            inputs += self._next_tokens(row, guesses_a_row)
        position_rows = len(live[0].prompt.positions)
        self._forward(
            self._embed([one.token for one in inputs]),
            torch.tensor([one.position for one in inputs]).expand(position_rows, -1),
            [Span(one.path, len(one.path) - 1, len(one.path)) for one in inputs],
            block=1,
        )

    def _next_tokens(self, row: _Writing, most_guesses: int) -> list[_NextToken]:
        """Gives a slot to the row's newest token, and to each guess of how the reply goes on."""
        written = tuple(row.draft.tokens)
        position = row.last_position + len(written)
        most_guesses = min(most_guesses, row.draft.room - 1)
        ahead = guesses(row.prompt.tokens, written, self._closing, most_guesses) if most_guesses else []
        own_slot, *guess_slots = self._tree.take(1 + len(ahead))
        row.path.append(own_slot)
        row.guessed = {written + guess: slot for guess, slot in zip(ahead, guess_slots, strict=True)}
        tokens = [_NextToken(written[-1], position, row.path)]
        for guess in ahead:
            branch = [row.guessed[written + guess[:length]] for length in range(1, len(guess) + 1)]
            tokens.append(_NextToken(guess[-1], position + len(guess), row.path + branch))
        return tokens

    def _embed(self, tokens: list[int]) -> Tensor:
        embeddings: Tensor = self._model.get_input_embeddings()(torch.tensor(tokens, device=self._model.device))
        return embeddings

    def _prefill_pass(self, pieces: list[_Piece]) -> None:
        embeddings = self._embed([token for piece in pieces for token in piece.tokens])
        deepstack = self._put_images_into(embeddings, pieces)
        positions = torch.cat([piece.positions for piece in pieces], dim=1)
        self._forward(embeddings, positions, [piece.span for piece in pieces], self._block, **deepstack)

    def _put_images_into(self, embeddings: Tensor, pieces: list[_Piece]) -> dict[str, Any]:
        """Overwrites the embeddings of image tokens. Returns the further inputs of a decoder with DeepStack."""
        image_rows: list[int] = []
        image_features: list[Tensor] = []
        offset = 0
        for piece in pieces:
            span = piece.span
            for image in piece.prompt.images:
                inside = [row for row, index in enumerate(image.indices) if span.start <= index < span.end]
                image_rows += [offset + image.indices[row] - span.start for row in inside]
                image_features.append(image.features[inside])
            offset += span.end - span.start
        if not image_rows:
            return {}
        first, *later = torch.cat(image_features).to(embeddings).split(self._hidden_size, dim=1)
        embeddings[image_rows] = first
        if not later:
            return {}
        is_image = torch.zeros(1, len(embeddings), dtype=torch.bool)
        is_image[0, image_rows] = True
        return {"visual_pos_masks": is_image, "deepstack_visual_embeds": later}

    def _forward(self, embeddings: Tensor, positions: Tensor, spans: list[Span], block: int, **inputs: Any) -> None:
        """Runs one packed row through the decoder, and keeps each token's keys, values and hidden state in its slot."""
        layout = Layout(spans, block, embeddings.device)
        self._cache.slots = layout.slots
        positions = positions.to(embeddings.device)
        with pooled(self._decoder):
            hidden = self._decoder(
                inputs_embeds=embeddings[None],
                position_ids=positions if len(positions) == 1 else positions[:, None],
                cache=self._cache,
                use_cache=True,
                layout=layout,
                **inputs,
            ).last_hidden_state[0]
        if self._hidden is None:
            self._hidden = hidden.new_empty(self.capacity + 1, self._hidden_size)
        self._hidden[layout.slots] = hidden
        self.work.tokens += len(hidden)
        # The token at index i attends to i + 1 keys.
        self.work.attended += sum((span.start + span.end + 1) * (span.end - span.start) // 2 for span in spans)
